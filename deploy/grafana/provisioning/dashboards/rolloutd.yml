apiVersion: 1

providers:
  - name: rolloutd
    type: file
    options:
      path: /var/lib/grafana/dashboards
