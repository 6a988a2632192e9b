# Threads in the command's own process. No port is opened. This is the default.
type: laptop
threads: 4          # leave out for every core that the process may use
