FROM python:3.11 AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/kvatlas \
    && /opt/kvatlas/bin/pip install --no-cache-dir --constraint constraints.txt \
        '.[kubernetes,models,picker,tracing]'

FROM python:3.11-slim
COPY --from=build /opt/kvatlas /opt/kvatlas
ENV PATH=/opt/kvatlas/bin:$PATH HF_HOME=/tmp/huggingface
USER 65532:65532
ENTRYPOINT ["kvatlas"]
CMD ["--help"]
