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
      - file: docs/large-data
        entries:
          - file: notebooks/02-larger-than-memory
      - file: docs/cluster
        entries:
          - file: cluster/README
      - file: docs/dask-frames
      - file: docs/feature-extraction
        entries:
          - file: notebooks/04-features
      - file: docs/time-and-groups
      - file: docs/credit-and-pricing
        entries:
          - file: notebooks/11-credit-score
          - file: notebooks/12-claims
      - file: docs/features
        entries:
          - file: notebooks/09-sensor-windows
          - file: notebooks/10-text-to-intents
      - file: docs/tuning
      - file: docs/serving
      - file: docs/online-learning
        entries:
          - file: notebooks/05-streams
      - file: docs/xarray
        entries:
          - file: notebooks/08-land-cover
      - file: docs/images
      - file: docs/devices
      - file: docs/troubleshooting
  - file: docs/how-it-works
    entries:
      - file: docs/mlmo-elm
        entries:
          - file: notebooks/03-mlmo-elm
      - file: docs/default-fit
      - file: docs/methods
      - file: docs/conceptors
        entries:
          - file: notebooks/06-conceptors
      - file: docs/architecture
  - file: docs/reference
    entries:
      - file: docs/api
      - file: docs/generated/api
      - file: docs/commands
      - file: docs/files
      - file: docs/formats
      - file: docs/benchmarks
      - file: CHANGELOG
      - file: CONTRIBUTING
