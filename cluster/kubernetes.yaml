# A training job for the Dask operator. Set the image, which needs delm[s3], and the bucket.
# For feature extraction, change the job's arguments to those in the comment.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: delm
spec:
  job:
    spec:
      # A failed job ends and frees its workers. The operator starts a job only when it is created,
      # so delete it and apply it again. It then resumes from its checkpoint.
      restartPolicy: Never
      volumes: &volumes
        - name: tls
          secret: { secretName: delm-tls }
      containers:
        - name: job
          image: &image YOUR-IMAGE
          # [delm, transform, s3://BUCKET/model.zarr, s3://BUCKET/data.zarr, -o, s3://BUCKET/features.zarr, ...]
          args:
            - delm
            - fit
            - s3://BUCKET/train.zarr
            - --output=s3://BUCKET/model.zarr
            - --model=mlmo-elm
            - --checkpoint=s3://BUCKET/checkpoint
            - --scheduler=tls://delm-scheduler:8786
            - --tls=/tls
            - --wait-for=8 # the replicas below
          env: # the scheduler's pod may start later than this one
            - { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 15min }
          volumeMounts: &mounts
            - { name: tls, mountPath: /tls, readOnly: true }
  cluster:
    spec:
      scheduler:
        spec:
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args:
                - dask
                - scheduler
                - --protocol=tls
                - --dashboard-address=127.0.0.1:8787
                - --tls-ca-file=/tls/ca.pem
                - --tls-cert=/tls/cert.pem
                - --tls-key=/tls/key.pem
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
              readinessProbe:
                tcpSocket: { port: tcp-comm }
              volumeMounts: *mounts
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: delm
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
      worker:
        replicas: 8
        spec:
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - tls://delm-scheduler:8786
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --memory-limit=8GB
                - --dashboard-address=127.0.0.1:0
                - --tls-ca-file=/tls/ca.pem
                - --tls-cert=/tls/cert.pem
                - --tls-key=/tls/key.pem
              resources:
                limits: { cpu: "4", memory: 8G }
              volumeMounts: *mounts
