# Prometheus rules for gradcoord. docs/monitoring.md says what to do about each alert.
#
# `job` and `namespace` are the scrape target's, and tell installations apart. Alerts leave out the
# instance, so that one which is firing stays the same alert after a takeover.
#
# A job can misbehave before its first scrape, and increase() takes no account of the value at
# which a counter first appears. So each rule on a job's counter has a term for a new series.
groups:
  - name: gradcoord-jobs
    rules:
      - alert: GradcoordJobStalled
        expr: max by (namespace, job, training_job) (gradcoord_job_open_round_age_seconds) > 120
        labels:
          severity: critical
        annotations:
          summary: Job {{ $labels.training_job }} is stalled
          description: >-
            A round has been open for {{ $value | humanizeDuration }}. The status page names the
            ranks that it waits for.

      - alert: GradcoordJobIdle
        expr: |
          time() - max by (namespace, job, training_job) (gradcoord_job_last_round_time_seconds) > 1800
          unless max by (namespace, job, training_job) (gradcoord_job_open_round_age_seconds) > 120
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.training_job }} makes no progress
          description: >-
            No round has ended for {{ $value | humanizeDuration }}. Its ranks all hang outside
            gradcoord, or too few have joined.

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
            {{ $value | humanizePercentage }} of its steps in the last 10 minutes met a NaN or an
            infinity.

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
