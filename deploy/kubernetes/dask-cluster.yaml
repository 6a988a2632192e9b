# A standing cluster for job.yaml. It needs the Dask operator, and a key that all its members share:
#     openssl req -x509 -newkey rsa:3072 -nodes -days 90 -subj /CN=skysift -keyout tls.key -out tls.crt
#     kubectl create secret tls skysift-tls --cert tls.crt --key tls.key
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: skysift
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: registry.example.org/skysift:latest
          command: [dask, scheduler]
          args:
            - --host=0.0.0.0
            - --protocol=tls
            - --tls-ca-file=/etc/skysift-tls/tls.crt
            - --tls-cert=/etc/skysift-tls/tls.crt
            - --tls-key=/etc/skysift-tls/tls.key
            # Dask opens a plain HTTP port even without a dashboard, so keep it inside the pod.
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
            # This port only tells the operator which workers to remove, and whether the cluster is idle.
            - --preload=skysift.cluster.operator_api
            - --operator-address=0.0.0.0:8788
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8788, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          resources:
            requests: {cpu: "1", memory: 2G}
            limits: {memory: 2G}
          volumeMounts:
            - {name: tls, mountPath: /etc/skysift-tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: skysift-tls}}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: skysift
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8788, targetPort: http-dashboard}
  worker:
    replicas: 16
    spec:
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: registry.example.org/skysift:latest
          command: [dask, worker]
          args:
            - tls://skysift-scheduler:8786
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=2
            - --memory-limit=4GB
            - --protocol=tls
            - --tls-ca-file=/etc/skysift-tls/tls.crt
            - --tls-cert=/etc/skysift-tls/tls.crt
            - --tls-key=/etc/skysift-tls/tls.key
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          envFrom:
            # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_ENDPOINT_URL
            - secretRef: {name: s3-credentials}
          resources:
            requests: {cpu: "2", memory: 4G}
            limits: {memory: 4G}
          volumeMounts:
            - {name: tls, mountPath: /etc/skysift-tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: skysift-tls}}
