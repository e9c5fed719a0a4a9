FROM python:3.11-slim

COPY pyproject.toml README.md LICENSE requirements.lock /src/
COPY context_proxy /src/context_proxy
RUN python -m venv /opt/context-proxy \
    && /opt/context-proxy/bin/pip install --quiet --no-cache-dir -c /src/requirements.lock "/src[otel,postgres]" \
    && install -d -o 10001 -g 10001 /data
ENV PATH=/opt/context-proxy/bin:$PATH

# The store is written here, and a proxy.yaml that is mounted here is read.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=20s CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/healthz', timeout=10)"]
ENTRYPOINT ["context-proxy"]
CMD ["serve", "--host", "0.0.0.0"]
