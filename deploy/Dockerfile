# An image with nothing but memattach added. Build it in a folder that has the binary:
#   docker build -t memattach -f path/to/Dockerfile .
# The base needs a glibc that is no older than the one that the binary was built for. The wheel's runs on any since 2.17.
# With --build-arg BASE=YOUR_IMAGE, the result can start your job: `memattach run --watch -- python train.py`.
ARG BASE=debian:stable-slim
FROM ${BASE}
COPY memattach /usr/local/bin/memattach
ENTRYPOINT ["memattach"]
