# prometheus --config.file=deploy/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: inferry
    static_configs:
      - targets: ["127.0.0.1:8000"] # each server. On Ray, one proxy tells of every replica
    # With --api-key, /metrics needs the key too:
    # authorization: {credentials_file: /etc/prometheus/inferry-key}
