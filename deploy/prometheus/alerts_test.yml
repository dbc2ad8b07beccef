# promtool test rules alerts_test.yml
#
# Series have a value a minute. `0x9` is ten zeros, `0+60x9` rises by 60 nine times, and `_` is a missed scrape.
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: a daemon that stays away is down, and one that restarts is not
    interval: 1m
    input_series:
      - series: up{job="rolloutd", instance="a"}
        values: 1 0 1 1 0x5 1
      - series: up{job="other", instance="b"}
        values: 0x10
    alert_rule_test:
      - {alertname: RolloutdDown, eval_time: 1m}
      - {alertname: RolloutdDown, eval_time: 5m}
      - alertname: RolloutdDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: rolloutd, instance: a}
            exp_annotations:
              summary: rolloutd on a does not answer.
              runbook: docs/runbook.md#rolloutddown
      - {alertname: RolloutdDown, eval_time: 10m}

  - name: a job without targets is down
    interval: 1m
    input_series:
      - series: up{job="other", instance="b"}
        values: 1x5
    alert_rule_test:
      - alertname: RolloutdDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: rolloutd}
            exp_annotations:
              summary: Prometheus has no target in the job rolloutd.
              runbook: docs/runbook.md#rolloutddown

  - name: restart after restart fires, and an upgrade does not
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="rolloutd", instance="a"}
        values: 0x19 1200x19 2400+60x3 2580x20
      - series: process_start_time_seconds{job="other", instance="b"}
        values: 0+60x60
    alert_rule_test:
      - {alertname: RolloutdRestarting, eval_time: 21m}
      - {alertname: RolloutdRestarting, eval_time: 42m}
      - alertname: RolloutdRestarting
        eval_time: 43m
        exp_alerts:
          - exp_labels: {severity: critical, job: rolloutd, instance: a}
            exp_annotations:
              summary: rolloutd on a has restarted 4 times in 15 minutes.
              runbook: docs/runbook.md#rolloutdrestarting
      - {alertname: RolloutdRestarting, eval_time: 60m}

  - name: an age is a stall only well past the stream's own max_file_age
    interval: 1m
    input_series:
      - series: rolloutd_unpublished_age_seconds{instance="a", stream="s"}
        values: 0+60x29 0
      - series: rolloutd_max_file_age_seconds{instance="a", stream="s"}
        values: 300x30
      - series: rolloutd_unpublished_age_seconds{instance="a", stream="hourly"}
        values: 0+60x30
      - series: rolloutd_max_file_age_seconds{instance="a", stream="hourly"}
        values: 3600x30
    alert_rule_test:
      - {alertname: RolloutdPublishingStalled, eval_time: 15m}
      - alertname: RolloutdPublishingStalled
        eval_time: 16m
        exp_alerts: &stalled
          - exp_labels: {severity: warning, instance: a, stream: s}
            exp_annotations:
              summary: Samples of s on a are not being published.
              runbook: docs/runbook.md#rolloutdpublishingstalled
      - {alertname: RolloutdPublishingStalled, eval_time: 29m, exp_alerts: *stalled}
      - {alertname: RolloutdPublishingStalled, eval_time: 30m}

  - name: errors are a stall if they go on and no file gets out
    interval: 1m
    input_series:
      - series: rolloutd_publish_errors_total{instance="a", stream="s"}
        values: 0+4x10
      - series: rolloutd_published_files_total{instance="a", stream="s"}
        values: 7x10
      - series: rolloutd_publish_errors_total{instance="a", stream="flaky"}
        values: 0+4x10
      - series: rolloutd_published_files_total{instance="a", stream="flaky"}
        values: 0+1x10
      - series: rolloutd_publish_errors_total{instance="a", stream="once"}
        values: 0 1x9
      - series: rolloutd_published_files_total{instance="a", stream="once"}
        values: 7x10
    alert_rule_test:
      - {alertname: RolloutdPublishingStalled, eval_time: 5m}
      - {alertname: RolloutdPublishingStalled, eval_time: 6m, exp_alerts: *stalled}

  - name: a spool is filling if it stays above a half
    interval: 1m
    input_series:
      - series: rolloutd_spool_bytes{instance="a"}
        values: 40x9 70 70 40 60x5 10
      - series: rolloutd_spool_max_bytes{instance="a"}
        values: 100x19
    alert_rule_test:
      - {alertname: RolloutdSpoolFilling, eval_time: 9m}
      - {alertname: RolloutdSpoolFilling, eval_time: 11m}
      - alertname: RolloutdSpoolFilling
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The spool on a is 60% full.
              runbook: docs/runbook.md#rolloutdspoolfilling
      - {alertname: RolloutdSpoolFilling, eval_time: 19m}

  - name: a disk is filling if it stays below 1 GiB, or below half if it is small
    interval: 1m
    input_series:
      - series: rolloutd_spool_disk_free_bytes{instance="a"}
        values: 943718400x9 53687091200
      - series: rolloutd_spool_disk_size_bytes{instance="a"}
        values: 107374182400x10
      - series: rolloutd_spool_disk_free_bytes{instance="steady"}
        values: 5368709120x10
      - series: rolloutd_spool_disk_size_bytes{instance="steady"}
        values: 107374182400x10
      - series: rolloutd_spool_disk_free_bytes{instance="small"}
        values: 62914560x9 104857600
      - series: rolloutd_spool_disk_size_bytes{instance="small"}
        values: 134217728x10
      - series: rolloutd_spool_disk_free_bytes{instance="empty"}
        values: 125829120x10
      - series: rolloutd_spool_disk_size_bytes{instance="empty"}
        values: 134217728x10
    alert_rule_test:
      - {alertname: RolloutdDiskFilling, eval_time: 4m}
      - alertname: RolloutdDiskFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The spool's disk on a is filling, and has 900MiB free.
              runbook: docs/runbook.md#rolloutddiskfilling
          - exp_labels: {severity: warning, instance: small}
            exp_annotations:
              summary: The spool's disk on small is filling, and has 60MiB free.
              runbook: docs/runbook.md#rolloutddiskfilling
      - {alertname: RolloutdDiskFilling, eval_time: 10m}

  - name: a disk is filling if the spool holds more than is free
    interval: 1m
    input_series:
      - series: rolloutd_spool_disk_free_bytes{instance="a"}
        values: 3221225472x10
      - series: rolloutd_spool_disk_size_bytes{instance="a"}
        values: 107374182400x10
      - series: rolloutd_spool_bytes{instance="a"}
        values: 4294967296x9 2147483648
    alert_rule_test:
      - alertname: RolloutdDiskFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The spool's disk on a is filling, and has 3GiB free.
              runbook: docs/runbook.md#rolloutddiskfilling
      - {alertname: RolloutdDiskFilling, eval_time: 10m}

  - name: a disk is filling if it would run out within two hours
    interval: 1m
    input_series:
      - series: rolloutd_spool_disk_free_bytes{instance="fast"}
        values: 64424509440-1073741824x30
      - series: rolloutd_spool_disk_size_bytes{instance="fast"}
        values: 107374182400x30
      - series: rolloutd_spool_disk_free_bytes{instance="slow"}
        values: 42949672960-104857600x30
      - series: rolloutd_spool_disk_size_bytes{instance="slow"}
        values: 107374182400x30
    alert_rule_test:
      - {alertname: RolloutdDiskFilling, eval_time: 15m}
      - alertname: RolloutdDiskFilling
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: fast}
            exp_annotations:
              summary: The spool's disk on fast is filling, and has 44GiB free.
              runbook: docs/runbook.md#rolloutddiskfilling

  - name: backpressure is sustained even if it lets up now and then
    interval: 1m
    input_series:
      - series: rolloutd_backpressure{instance="a", stream="s"}
        values: 0x5 1 1 0 1 1 0 1 1 0 1 1 0x5
      - series: rolloutd_backpressure{instance="a", stream="brief"}
        values: 1 0x9 1 1 0x9
    alert_rule_test:
      - {alertname: RolloutdBackpressure, eval_time: 0m}
      - {alertname: RolloutdBackpressure, eval_time: 7m}
      - alertname: RolloutdBackpressure
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, stream: s}
            exp_annotations:
              summary: Writers of s on a are waiting for the spool.
              runbook: docs/runbook.md#rolloutdbackpressure
      - {alertname: RolloutdBackpressure, eval_time: 21m}

  - name: refusals fire for a quarter of an hour, those before the first scrape too
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="rolloutd", instance="a"}
        values: 0x50
      - series: rolloutd_refusals_total{job="rolloutd", instance="a", reason="columns"}
        values: 1x29 2x20
      - series: rolloutd_refusals_total{job="rolloutd", instance="a", reason="limit"}
        values: 0x50
    alert_rule_test:
      - alertname: RolloutdBatchesRefused
        eval_time: 1m
        exp_alerts: &refused
          - exp_labels: {severity: warning, job: rolloutd, instance: a, reason: columns}
            exp_annotations:
              summary: rolloutd on a has refused a client, for the reason columns.
              runbook: docs/runbook.md#rolloutdbatchesrefused
      - {alertname: RolloutdBatchesRefused, eval_time: 20m}
      - {alertname: RolloutdBatchesRefused, eval_time: 30m, exp_alerts: *refused}
      - {alertname: RolloutdBatchesRefused, eval_time: 46m}

  - name: drops fire for a quarter of an hour, those of a new stream too
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="rolloutd", instance="a"}
        values: 0x70
      - series: rolloutd_dropped_samples_total{job="rolloutd", instance="a", stream="s"}
        values: _x20 5x29 9x20
      - series: rolloutd_dropped_samples_total{job="rolloutd", instance="a", stream="sound"}
        values: 0x70
    alert_rule_test:
      - {alertname: RolloutdSamplesDropped, eval_time: 1m}
      - alertname: RolloutdSamplesDropped
        eval_time: 21m
        exp_alerts: &dropped
          - exp_labels: {severity: warning, job: rolloutd, instance: a, stream: s}
            exp_annotations:
              summary: Writers of s on a have dropped samples.
              runbook: docs/runbook.md#rolloutdsamplesdropped
      - {alertname: RolloutdSamplesDropped, eval_time: 40m}
      - {alertname: RolloutdSamplesDropped, eval_time: 50m, exp_alerts: *dropped}
      - {alertname: RolloutdSamplesDropped, eval_time: 66m}

  - name: drops while the daemon was away fire, and old ones do not after missed scrapes
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="rolloutd", instance="a"}
        values: 0x19 _x20 2400x19 _x10 2400x19
      - series: rolloutd_dropped_samples_total{job="rolloutd", instance="a", stream="s"}
        values: 0x19 _x20 500x19 _x10 500x19
    alert_rule_test:
      - {alertname: RolloutdSamplesDropped, eval_time: 41m, exp_alerts: *dropped}
      - {alertname: RolloutdSamplesDropped, eval_time: 83m}

  - name: damage found in recovery fires at the first scrape, and until an hour after a restart
    interval: 1m
    input_series:
      - series: rolloutd_spool_damage_total{instance="a", stream="s"}
        values: 1x9 0x70
      - series: rolloutd_spool_damage_total{instance="a", stream="sound"}
        values: 0x80
    alert_rule_test:
      - alertname: RolloutdSpoolDamaged
        eval_time: 0m
        exp_alerts: &damaged
          - exp_labels: {severity: critical, instance: a, stream: s}
            exp_annotations:
              summary: The spool of s on a is damaged, and samples may be lost.
              runbook: docs/runbook.md#rolloutdspooldamaged
      - {alertname: RolloutdSpoolDamaged, eval_time: 60m, exp_alerts: *damaged}
      - {alertname: RolloutdSpoolDamaged, eval_time: 71m}

  - name: lost samples are damage, and one alert with it
    interval: 1m
    input_series:
      - series: rolloutd_lost_samples_total{instance="a", stream="s"}
        values: 0 3 3
      - series: rolloutd_spool_damage_total{instance="a", stream="s"}
        values: 0 0 1
    alert_rule_test:
      - {alertname: RolloutdSpoolDamaged, eval_time: 0m}
      - {alertname: RolloutdSpoolDamaged, eval_time: 1m, exp_alerts: *damaged}
      - {alertname: RolloutdSpoolDamaged, eval_time: 2m, exp_alerts: *damaged}

  - name: a failed reload fires unless it is soon put right
    interval: 1m
    input_series:
      - series: rolloutd_config_last_reload_successful{instance="a"}
        values: 1x5 0 0 1 0x5 1
    alert_rule_test:
      - {alertname: RolloutdReloadFailed, eval_time: 5m}
      - {alertname: RolloutdReloadFailed, eval_time: 7m}
      - alertname: RolloutdReloadFailed
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: rolloutd on a could not reload its configuration, and keeps the old one.
              runbook: docs/runbook.md#rolloutdreloadfailed
      - {alertname: RolloutdReloadFailed, eval_time: 15m}
