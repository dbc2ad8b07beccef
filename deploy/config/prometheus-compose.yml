# Prometheus within compose.yaml, where the daemon goes by its service's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rolloutd
    static_configs:
      - targets: ["rolloutd:9733"]
