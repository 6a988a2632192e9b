# What `--cluster kubernetes` does in its namespace. Bind it to the user or service account that runs it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: skysift-driver
rules:
  - {apiGroups: [kubernetes.dask.org], resources: [daskclusters], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}  # only from outside the cluster
