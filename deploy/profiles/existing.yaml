# A scheduler that someone else started. Without TLS, `--cluster tcp://head:8786` needs no profile.
type: existing
address: tls://head.example.org:8786
tls_ca: keys/ca.crt         # paths are relative to this file
tls_cert: keys/client.crt
tls_key: keys/client.key
wait: 10min                 # give up after this long without a worker
