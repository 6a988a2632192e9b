# The image is that of deploy/Dockerfile. The volume holds the workflow, its data and its products.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: skysift-run
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A new pod resumes. A killed one's claim lapses after 60 s, which these retries outlast.
      backoffLimit: 4
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 90
          containers:
            - name: skysift
              image: registry.example.org/skysift:latest
              command: [skysift, run, /survey/workflow.yaml]
              env:
                - {name: DASK_NUM_WORKERS, value: "4"}
              resources:
                requests: {cpu: "4", memory: 4G}
                limits: {memory: 8G}
              volumeMounts:
                - {name: survey, mountPath: /survey}
          volumes:
            - name: survey
              persistentVolumeClaim: {claimName: survey}
