# A DaskCluster for the length of the command. The Dask operator must be installed.
type: kubernetes
image: registry.example.org/skysift:latest    # from deploy/Dockerfile, with the code that the command runs
namespace: default
workers: 16
threads: 2
memory: 4GB
secrets:            # their keys become the workers' environment
  - s3-credentials
environment:
  AWS_ENDPOINT_URL: https://s3.example.org
volumes:            # claims, mounted where the command sees the same files
  survey-data: /data
