# One image for the command, the scheduler and the workers. From the repository's root:
#     docker build -f deploy/Dockerfile -t skysift .
# Use the Python version of the machine that runs the command: --build-arg PYTHON=3.11
ARG PYTHON=3.12
FROM python:${PYTHON}-slim

COPY pyproject.toml README.md /tmp/skysift/
COPY src /tmp/skysift/src
RUN pip install --no-cache-dir '/tmp/skysift[s3,kubernetes]' \
    && rm -r /tmp/skysift \
    && useradd --uid 1000 --create-home skysift

USER 1000
WORKDIR /home/skysift
# Compiled kernels go here, so that the image also works under another user id.
ENV XDG_CACHE_HOME=/tmp/cache
CMD ["skysift", "--help"]
