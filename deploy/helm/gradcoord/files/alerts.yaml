# Prometheus rules for gradcoord. Each alert's `runbook` says what to do about it.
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
          runbook: >-
            Read the stacks with `gradcoord status --job NAME --stacks`. At --stall-timeout the job
            fails, or if it is elastic goes on without the rank, whose process you must stop.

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
          runbook: >-
            If the job is forming, start the workers that the status page says it lacks. Otherwise
            run `gradcoord status --job NAME --stacks`, and suspect shared storage.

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
          runbook: >-
            Look at the slow phase on that host. In an elastic job, `gradcoord drain` takes the rank
            or the host out, and loses no step.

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
          runbook: >-
            Read the post-mortem with `gradcoord status --job NAME`. A job that was killed on
            purpose counts too. The alert clears 15 minutes after the job's end.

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
          runbook: >-
            From the first step, suspect the layout or a missing all-reduce. Later and on one rank,
            suspect its hardware. If the job has ended, see the status page's recent errors.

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
          runbook: >-
            If the status page always names one rank, suspect its data or hardware, and otherwise
            the learning rate or the loss scale. A float16 run may fire this while its scale
            settles.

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
          runbook: >-
            The status page's recent errors say which workers were lost. Look for preemption, kills
            for lack of memory, or one bad node.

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
          runbook: >-
            Check that the coordinators run and are scraped, and then look in their logs for the
            store's error. A leader without its lease still completes steps.

      - alert: GradcoordStoreWritesFailing
        expr: sum by (namespace, job) (increase(gradcoord_store_writes_total{result="error"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: gradcoord cannot write to its store
          description: An epoch starts only once it is stored. The coordinator's log gives the cause.
          runbook: >-
            Look for a full disk, a ResourceQuota or a missing permission. Running epochs go on, and
            the rest resumes by itself once the store works.
