# A whole configuration for a Prometheus on the daemon's machine. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard find daemons by this name.
  - job_name: rolloutd
    static_configs:
      - targets: ["127.0.0.1:9733"]
