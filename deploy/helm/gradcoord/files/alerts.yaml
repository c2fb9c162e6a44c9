# Prometheus rules for gradcoord. docs/monitoring.md says what to do about each alert.
#
# `job` and `namespace` are the scrape target's, and tell installations apart. Alerts leave out the
# instance, so that one which is firing stays the same alert after a takeover.
#
# A job can misbehave before its first scrape, and increase() takes no account of the value at
# which a counter first appears. So each rule on a job's counter has a term for a new series.
#
# An alert that names a rank has it as its value and not as a label, so it stays one alert.
groups:
  - name: gradcoord-jobs
    rules:
      # A wait on a rank that still works is no hang, however long it is.
      - alert: GradcoordJobStalled
        expr: |
          max by (namespace, job, training_job) (gradcoord_job_culprit_rank{fault="hang"})
          and max by (namespace, job, training_job) (gradcoord_job_hang_seconds) > 120
        labels:
          severity: critical
        annotations:
          summary: Job {{ $labels.training_job }} hangs
          description: >-
            {{ if ge $value 0.0 }}Rank {{ $value }} has not moved for over 2 minutes, and others wait
            for it. The status page has its host, phase and stack.{{ else }}Its ranks have waited for
            each other for over 2 minutes. The status page says in which calls.{{ end }}

      # An evaluation, a compilation or a checkpoint gets as long as the default --busy-timeout.
      - alert: GradcoordJobIdle
        expr: |
          max by (namespace, job, training_job) (
            gradcoord_job_idle_seconds > 3 * 3600
            or gradcoord_job_idle_seconds > 1800 and gradcoord_job_busy_ranks == 0
          )
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.training_job }} makes no progress
          description: >-
            For {{ $value | humanizeDuration }}, no round has ended and no rank has moved. Its ranks
            are all stuck, or too few have joined.

      - alert: GradcoordStraggler
        expr: |
          max by (namespace, job, training_job) (gradcoord_job_culprit_rank{fault="straggler"})
          and max by (namespace, job, training_job) (gradcoord_job_straggler_lost_seconds) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.training_job }} has a straggler
          description: >-
            Rank {{ $value }} keeps working longer than its peers, and has cost the job over a
            minute. The status page has its host and its time by phase.

      # A job that has failed lasts until its last worker goes, which a hung one never does.
      #
      # torchrun ends its workers' job NAME.round-... to restart them, also just to admit a node.
      # That is no failure while its agents' job NAME.nodes runs, or if that has finished.
      - alert: GradcoordJobFailed
        expr: |
          group by (namespace, job, training_job) (
            label_replace(
              gradcoord_job_state{state="failed"} == 1
              or time() - max_over_time(gradcoord_job_end_time_seconds{outcome="failed"}[15m]) < 900,
              "agents", "$1.nodes", "training_job", "(.+)\\.round-[0-9]+-[0-9a-f]+"
            )
            unless on (namespace, job, agents) label_replace(
              gradcoord_job_state{state="running"} == 1
              or gradcoord_job_end_time_seconds{outcome="finished"},
              "agents", "$1", "training_job", "(.+)"
            )
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.training_job }} has failed
          description: The status page has its first cause, with the rank and the host.

      # The error usually ends the job, perhaps before a scrape has seen it. Then only the
      # coordinator's own counter is left, and the alert has no training_job.
      - alert: GradcoordReplicaDrift
        expr: |
          sum by (namespace, job, training_job) (
            increase(gradcoord_job_replica_drifts_total[15m]) > 0
            or (
              last_over_time(gradcoord_job_replica_drifts_total[15m]) > 0
              unless gradcoord_job_replica_drifts_total offset 15m
            )
          )
          or on (namespace, job)
          sum by (namespace, job) (increase(gradcoord_refusals_total{reason="replica"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Replicas differ in {{ with $labels.training_job }}job {{ . }}{{ else }}a job that has ended{{ end }}
          description: >-
            Copies of a gradient that should be equal were not. The status page names the partition
            and the ranks.

      # Dynamic loss scaling overflows about once in 2,000 steps on purpose, so this is a share.
      - alert: GradcoordNonFiniteSteps
        expr: |
          max by (namespace, job, training_job) (gradcoord_job_culprit_rank{fault="nonfinite"})
          and
          sum by (namespace, job, training_job) (
            gradcoord_job_nonfinite_steps_total - gradcoord_job_nonfinite_steps_total offset 10m >= 0
            or gradcoord_job_nonfinite_steps_total and time() - gradcoord_job_start_time_seconds < 900
          )
          /
          sum by (namespace, job, training_job) (
            gradcoord_job_steps_total - gradcoord_job_steps_total offset 10m >= 0
            or gradcoord_job_steps_total and time() - gradcoord_job_start_time_seconds < 900
          ) > 0.01
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.training_job }} has non-finite steps
          description: >-
            Over 1% of its steps in the last 10 minutes met a NaN or an infinity.
            {{- if ge $value 0.0 }} The last of them began on rank {{ $value }}.{{ end }}

      - alert: GradcoordJobChurn
        expr: |
          sum by (namespace, job, training_job) (
            gradcoord_job_epochs_total - gradcoord_job_epochs_total offset 15m >= 0
            or gradcoord_job_epochs_total and time() - gradcoord_job_start_time_seconds < 1200
          ) > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The members of job {{ $labels.training_job }} keep changing
          description: It has formed {{ $value }} epochs in 15 minutes.

  - name: gradcoord-coordinator
    rules:
      # The first term remembers an installation whose replicas have all gone.
      - alert: GradcoordNoLeader
        expr: |
          group by (namespace, job) (last_over_time(gradcoord_lease_held[1h]))
          unless group by (namespace, job) (gradcoord_lease_held == 1)
          or on () absent(gradcoord_lease_held)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No gradcoord coordinator holds the lease
          description: >-
            No job can start or change its members. The coordinators are down, cannot reach their
            store, or cannot be scraped.

      - alert: GradcoordStoreWritesFailing
        expr: sum by (namespace, job) (increase(gradcoord_store_writes_total{result="error"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: gradcoord cannot write to its store
          description: An epoch starts only once it is stored. The coordinator's log gives the cause.
