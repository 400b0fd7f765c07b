# deploy/publish builds and pushes this. By hand, from the repository's root: docker build -f deploy/Dockerfile .
ARG BASE=python:3.11-slim-trixie

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/gpuledger \
    && /opt/gpuledger/bin/pip install --no-cache-dir --constraint constraints.txt ".[all]"

FROM ${BASE}
# Certifications start their Jobs with kubectl, and make a key for MPI with ssh-keygen.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends kubectl openssh-client \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 10001 gpuledger \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /var/lib/gpuledger gpuledger \
    && install -d -o 10001 -g 10001 -m 0770 /var/lib/gpuledger
COPY --from=build /opt/gpuledger /opt/gpuledger
ENV PATH=/opt/gpuledger/bin:$PATH GPULEDGER_LEDGER=/var/lib/gpuledger/ledger KUBECACHEDIR=/tmp/kubectl
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# A gpuledger.toml that is mounted here is found without a flag.
WORKDIR /etc/gpuledger
VOLUME /var/lib/gpuledger
EXPOSE 8080
ENTRYPOINT ["gpuledger"]
CMD ["serve", "--listen=0.0.0.0:8080"]
