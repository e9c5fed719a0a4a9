# The settings of the replicas in compose.yaml. The database's password is read from PGPASSWORD.
server: {log_format: json}
store: postgresql://proxy@database/proxy
retention_days: 30
auth:
  keys: [{name: web, key: "${WEB_KEY}"}]
  admin_key: "${ADMIN_KEY}"
routes:
  - name: chat
    model: openai/gpt-4o-mini
    compression: {max_tokens: auto}
