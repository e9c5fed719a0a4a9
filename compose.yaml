# Two replicas on ports 8001 and 8002, and their PostgreSQL. docs/deployment.md explains the variables.
x-replica: &replica
  build: .
  command: [serve, --config, /settings/proxy.yaml, --host, 0.0.0.0]
  restart: unless-stopped
  stop_grace_period: 70s # longer than server.drain_seconds
  depends_on:
    database: {condition: service_healthy}
  volumes:
    - ./deploy:/settings:ro # the folder, so that a reload sees a file that an editor has replaced
  environment:
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    WEB_KEY: ${WEB_KEY:?set WEB_KEY, the key that your clients will send}
    ADMIN_KEY: ${ADMIN_KEY:?set ADMIN_KEY}
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}

services:
  proxy-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]
  proxy-2:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: proxy
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "proxy"]
      interval: 3s
      retries: 20
    volumes:
      - database:/var/lib/postgresql/data

volumes:
  database:
