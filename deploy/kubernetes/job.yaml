# One scan on the cluster of dask-cluster.yaml. Without `--cluster`, it runs on this pod's threads.
apiVersion: v1
kind: ConfigMap
metadata:
  name: skysift-profile
data:
  cluster.yaml: |
    type: existing
    address: tls://skysift-scheduler:8786
    tls_ca: /etc/skysift-tls/tls.crt
    tls_cert: /etc/skysift-tls/tls.crt
    tls_key: /etc/skysift-tls/tls.key
    wait: 30min
---
apiVersion: batch/v1
kind: Job
metadata:
  name: skysift-scan
spec:
  # A new pod resumes. A killed one's claim lapses after 60 s, which these retries outlast.
  backoffLimit: 6
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: skysift
          image: registry.example.org/skysift:latest
          command: [skysift, scan]
          args:
            - s3://survey/cube.zarr
            - --output=s3://survey/maps.zarr
            - --cluster=/etc/skysift/cluster.yaml
            - --json
          envFrom:
            - secretRef: {name: s3-credentials}
          resources:
            requests: {cpu: "1", memory: 1G}
            limits: {memory: 2G}
          volumeMounts:
            - {name: profile, mountPath: /etc/skysift, readOnly: true}
            - {name: tls, mountPath: /etc/skysift-tls, readOnly: true}
      volumes:
        - {name: profile, configMap: {name: skysift-profile}}
        - {name: tls, secret: {secretName: skysift-tls}}
