# Worker processes on this machine, on loopback.
type: local
workers: 4          # leave out for one for each core
threads: 1          # of each worker
memory: 2GB         # of each worker
# dashboard: 127.0.0.1:8787    # needs bokeh
