# rolloutd with Prometheus and Grafana, on one machine. docs/operations.md says what goes in the .env file beside this.
name: rolloutd

services:
  rolloutd:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: ${ROLLOUTD_EXTRAS-s3}
    image: rolloutd:local
    pull_policy: build
    # The owner of ROLLOUTD_FOLDER, whose programs can then write to the socket and read the files.
    user: "${ROLLOUTD_USER:?set it to uid:gid, the owner of ROLLOUTD_FOLDER}"
    env_file:
      - path: rolloutd.env
        required: false
    volumes:
      - &folder
        type: bind
        source: "${ROLLOUTD_FOLDER:?set it to a folder for the socket, the spool and the data}"
        target: /var/lib/rolloutd
        bind:
          # The engine would make it as root, and the daemon could not write there.
          create_host_path: false
      - <<: *folder
        target: /run/rolloutd
      - ./config/container.yaml:/etc/rolloutd/rolloutd.yaml:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Time to publish the open files. What is left stays in the spool for the next start.
    stop_grace_period: 2m
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./config/prometheus-compose.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_SECURITY_ADMIN_PASSWORD: "${GRAFANA_PASSWORD:?set it to a password for the user admin}"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/rolloutd.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/var/lib/grafana/dashboards:ro
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  prometheus:
  grafana:
