# Each alert has an entry in docs/runbook.md, and tests in alerts_test.yml.
groups:
  - name: rolloutd
    rules:
      - alert: RolloutdDown
        expr: up{job="rolloutd"} == 0 or absent(up{job="rolloutd"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ if $labels.instance }}rolloutd on {{ $labels.instance }} does not answer
            {{- else }}Prometheus has no target in the job rolloutd{{ end }}.
          runbook: docs/runbook.md#rolloutddown

      - alert: RolloutdRestarting
        # A daemon that is restarted within seconds of each crash is never down for long.
        expr: changes(process_start_time_seconds{job="rolloutd"}[15m]) > 3
        labels:
          severity: critical
        annotations:
          summary: rolloutd on {{ $labels.instance }} has restarted {{ $value }} times in 15 minutes.
          runbook: docs/runbook.md#rolloutdrestarting

      - alert: RolloutdPublishingStalled
        # Age shows a hang, which makes no error. Errors show an outage long before a large max_file_age has passed.
        expr: |
          rolloutd_unpublished_age_seconds > rolloutd_max_file_age_seconds + 5 * 60
          or (increase(rolloutd_publish_errors_total[3m]) > 0 unless increase(rolloutd_published_files_total[3m]) > 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Samples of {{ $labels.stream }} on {{ $labels.instance }} are not being published.
          runbook: docs/runbook.md#rolloutdpublishingstalled

      - alert: RolloutdSpoolFilling
        # Files are cut early from 3/8, so a healthy spool does not stay above a half. Writers wait from 3/4.
        expr: rolloutd_spool_bytes / rolloutd_spool_max_bytes > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The spool on {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          runbook: docs/runbook.md#rolloutdspoolfilling

      - alert: RolloutdDiskFilling
        # Writers wait once the spool has about 70% of the room that other files leave, and always below 64 MiB.
        # The trend gives early warning when other files fill a large disk quickly.
        expr: |
          rolloutd_spool_disk_free_bytes < rolloutd_spool_disk_size_bytes / 2
          and (
            rolloutd_spool_disk_free_bytes < 2^30
            or rolloutd_spool_disk_free_bytes < rolloutd_spool_bytes
            or predict_linear(rolloutd_spool_disk_free_bytes[30m], 2 * 3600) < 64 * 2^20
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The spool's disk on {{ $labels.instance }} is filling, and has {{ $value | humanize1024 }}B free.
          runbook: docs/runbook.md#rolloutddiskfilling

      - alert: RolloutdBackpressure
        # An average, since a spool at its limit takes a few batches after each file that leaves it.
        expr: avg_over_time(rolloutd_backpressure[5m]) > 0.5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Writers of {{ $labels.stream }} on {{ $labels.instance }} are waiting for the spool.
          runbook: docs/runbook.md#rolloutdbackpressure

      - alert: RolloutdBatchesRefused
        # `increase` misses what a daemon has counted by its first scrape.
        expr: |
          increase(rolloutd_refusals_total[15m]) > 0
          or (rolloutd_refusals_total > 0 and on (job, instance) time() - process_start_time_seconds < 15 * 60)
        labels:
          severity: warning
        annotations:
          summary: rolloutd on {{ $labels.instance }} has refused a client, for the reason {{ $labels.reason }}.
          runbook: docs/runbook.md#rolloutdbatchesrefused

      - alert: RolloutdSamplesDropped
        # Writers report their drops as they connect, so a daemon or a stream can have some at its first scrape.
        expr: |
          increase(rolloutd_dropped_samples_total[15m]) > 0
          or (rolloutd_dropped_samples_total > 0 and on (job, instance) time() - process_start_time_seconds < 15 * 60)
          or (rolloutd_dropped_samples_total > 0 unless last_over_time(rolloutd_dropped_samples_total[1d] offset 15m))
        labels:
          severity: warning
        annotations:
          summary: Writers of {{ $labels.stream }} on {{ $labels.instance }} have dropped samples.
          runbook: docs/runbook.md#rolloutdsamplesdropped

      - alert: RolloutdSpoolDamaged
        # Recovery can find damage before the first scrape, so this takes the count and not its increase.
        # The hour keeps a prompt restart from hiding it.
        expr: |
          max_over_time(rolloutd_spool_damage_total[1h]) > 0 or max_over_time(rolloutd_lost_samples_total[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: The spool of {{ $labels.stream }} on {{ $labels.instance }} is damaged, and samples may be lost.
          runbook: docs/runbook.md#rolloutdspooldamaged

      - alert: RolloutdReloadFailed
        expr: rolloutd_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: rolloutd on {{ $labels.instance }} could not reload its configuration, and keeps the old one.
          runbook: docs/runbook.md#rolloutdreloadfailed
