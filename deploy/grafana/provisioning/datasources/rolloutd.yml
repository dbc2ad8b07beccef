apiVersion: 1

datasources:
  - name: Prometheus for rolloutd
    uid: rolloutd-prometheus
    type: prometheus
    access: proxy
    # From Grafana's environment, such as http://127.0.0.1:9090.
    url: ${PROMETHEUS_URL}
    jsonData:
      # Prometheus's scrape_interval, from which Grafana works out the window of a rate.
      timeInterval: 15s
