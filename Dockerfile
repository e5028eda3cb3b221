# PyTorch's wheels bring their own CUDA libraries, so this image uses a GPU with `--gpus all` and the CPU without.
FROM python:3.11-bookworm AS build
RUN python -m venv /opt/venv
COPY pyproject.toml README.md LICENSE start.py /opt/coseg/
COPY coseg_torch /opt/coseg/coseg_torch
RUN PIP_NO_CACHE_DIR=1 /opt/venv/bin/python /opt/coseg/start.py install cluster \
    && /opt/venv/bin/python -m compileall -q /opt/coseg

FROM python:3.11-slim-bookworm
COPY --from=build /opt /opt
RUN useradd --create-home --uid 1000 coseg && install -d -m 1777 /cache /data
# Weights go to /cache, which any `--user` can write to. PyTorch needs USER where that user has no name.
ENV PATH=/opt/venv/bin:$PATH XDG_CACHE_HOME=/cache USER=coseg
USER 1000
WORKDIR /data
ENTRYPOINT ["coseg"]
CMD ["--help"]
