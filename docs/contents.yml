root: README
entries:
  - file: docs/start
    entries:
      - file: docs/first-model
      - file: notebooks/01-first-model
      - file: notebooks/07-a-table
      - file: docs/migrating
  - file: docs/guides
    entries:
      - file: docs/usage
      - file: notebooks/02-larger-than-memory
      - file: docs/files
      - file: cluster/README
      - file: docs/xarray
      - file: notebooks/04-features
      - file: notebooks/08-land-cover
      - file: docs/evaluation
      - file: docs/credit-and-pricing
      - file: notebooks/11-credit-score
      - file: notebooks/12-claims
      - file: docs/features
      - file: notebooks/09-sensor-windows
      - file: notebooks/10-text-to-intents
      - file: docs/images
      - file: notebooks/05-streams
      - file: docs/devices
      - file: docs/troubleshooting
  - file: docs/how-it-works
    entries:
      - file: docs/methods
      - file: notebooks/03-mlmo-elm
      - file: docs/cross-fitting
      - file: docs/tables
      - file: docs/readout
      - file: docs/feedback-alignment
      - file: docs/conceptors
      - file: notebooks/06-conceptors
      - file: docs/architecture
  - file: docs/reference
    entries:
      - file: docs/api
      - file: docs/generated/api
      - file: docs/commands
      - file: docs/formats
      - file: docs/results
      - file: docs/performance
      - file: docs/scaling
      - file: CHANGELOG
      - file: CONTRIBUTING
