# For `promtool test rules`. Series have a sample a minute, from time 0.
rule_files:
  - ../../deploy/helm/gradcoord/files/alerts.yaml
evaluation_interval: 1m

tests:
  - name: a hang fires while it lasts, with its rank if it has one, and a long wait does not
    interval: 1m
    input_series:
      - series: gradcoord_job_hang_seconds{job="gc",instance="a",training_job="stuck"}
        values: 0+60x40 0
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="stuck",fault="hang"}
        values: -1 0x39 -1
      - series: gradcoord_job_hang_seconds{job="gc",instance="a",training_job="crossed"}
        values: 0+60x40 0
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="crossed",fault="hang"}
        values: -1x41
      - series: gradcoord_job_open_round_age_seconds{job="gc",instance="a",training_job="saves"}
        values: 0+60x41
      - series: gradcoord_job_wait_seconds{job="gc",instance="a",training_job="saves"}
        values: 0+60x41
      - series: gradcoord_job_hang_seconds{job="gc",instance="a",training_job="saves"}
        values: 0x41
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="saves",fault="hang"}
        values: -1x41
    alert_rule_test:
      - {eval_time: 2m, alertname: GradcoordJobStalled}
      - eval_time: 3m
        alertname: GradcoordJobStalled
        exp_alerts:
          - exp_labels: {severity: critical, job: gc, training_job: stuck}
            exp_annotations:
              summary: Job stuck hangs
              description: >-
                Rank 0 has not moved for over 2 minutes, and others wait for it. The status page has
                its host, phase and stack.
              runbook: &job_stalled_runbook >-
                Read the stacks with `gradcoord status --job NAME --stacks`. At --stall-timeout the
                job fails, or if it is elastic goes on without the rank, whose process you must
                stop.
          - exp_labels: {severity: critical, job: gc, training_job: crossed}
            exp_annotations:
              summary: Job crossed hangs
              description: >-
                Its ranks have waited for each other for over 2 minutes. The status page says in
                which calls.
              runbook: *job_stalled_runbook
      - {eval_time: 41m, alertname: GradcoordJobStalled}

  - name: a job whose ranks are all stuck is idle, one that saves only after hours, and agents never
    interval: 1m
    input_series:
      - series: gradcoord_job_idle_seconds{job="gc",instance="a",training_job="stuck"}
        values: 0+60x31 stale
      - series: gradcoord_job_busy_ranks{job="gc",instance="a",training_job="stuck"}
        values: 0x31 stale
      - series: gradcoord_job_idle_seconds{job="gc",instance="a",training_job="saves"}
        values: 0+60x181
      - series: gradcoord_job_busy_ranks{job="gc",instance="a",training_job="saves"}
        values: 1x181
      - series: gradcoord_job_last_round_time_seconds{job="gc",instance="a",training_job="x.nodes"}
        values: 0x181
      - series: gradcoord_job_idle_seconds{job="gc",instance="a",training_job="x.nodes"}
        values: 0x181
      - series: gradcoord_job_busy_ranks{job="gc",instance="a",training_job="x.nodes"}
        values: 0x181
    alert_rule_test:
      - {eval_time: 30m, alertname: GradcoordJobIdle}
      - eval_time: 31m
        alertname: GradcoordJobIdle
        exp_alerts:
          - exp_labels: {severity: warning, job: gc, training_job: stuck}
            exp_annotations:
              summary: Job stuck makes no progress
              description: >-
                For 31m 0s, no round has ended and no rank has moved. Its ranks are all stuck, or
                too few have joined.
              runbook: &job_idle_runbook >-
                If the job is forming, start the workers that the status page says it lacks.
                Otherwise run `gradcoord status --job NAME --stacks`, and suspect shared storage.
      - {eval_time: 180m, alertname: GradcoordJobIdle}
      - eval_time: 181m
        alertname: GradcoordJobIdle
        exp_alerts:
          - exp_labels: {severity: warning, job: gc, training_job: saves}
            exp_annotations:
              summary: Job saves makes no progress
              description: >-
                For 3h 1m 0s, no round has ended and no rank has moved. Its ranks are all stuck, or
                too few have joined.
              runbook: *job_idle_runbook

  - name: a straggler fires once it has cost a minute, and until it is no longer named
    interval: 1m
    input_series:
      - series: gradcoord_job_straggler_lost_seconds{job="gc",instance="a",training_job="run"}
        values: 0+12x20 0
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="run",fault="straggler"}
        values: -1 4095x19 -1
    alert_rule_test:
      - {eval_time: 10m, alertname: GradcoordStraggler}
      - eval_time: 11m
        alertname: GradcoordStraggler
        exp_alerts:
          - exp_labels: {severity: warning, job: gc, training_job: run}
            exp_annotations:
              summary: Job run has a straggler
              description: >-
                Rank 4095 keeps working longer than its peers, and has cost the job over a minute.
                The status page has its host and its time by phase.
              runbook: >-
                Look at the slow phase on that host. In an elastic job, `gradcoord drain` takes the
                rank or the host out, and loses no step.
      - {eval_time: 21m, alertname: GradcoordStraggler}

  - name: a failed job fires before it has gone and after, even once its name is used again
    interval: 1m
    input_series:
      - series: gradcoord_job_state{job="gc",instance="a",training_job="run",state="failed"}
        values: 0 1x3 stale _ 0x20
      - series: gradcoord_job_end_time_seconds{job="gc",instance="a",training_job="run",outcome="failed"}
        values: _x5 290 stale
      - series: gradcoord_job_end_time_seconds{job="gc",instance="a",training_job="old",outcome="failed"}
        values: -9000x25
      - series: gradcoord_job_end_time_seconds{job="gc",instance="a",training_job="done",outcome="finished"}
        values: 0x25
      - series: gradcoord_job_state{job="gc",instance="a",training_job="recovers",state="failed"}
        values: 0 0 1 1 0x20
    alert_rule_test:
      - {eval_time: 2m, alertname: GradcoordJobFailed}
      - eval_time: 3m
        alertname: GradcoordJobFailed
        exp_alerts: &failed
          - exp_labels: {severity: warning, job: gc, training_job: run}
            exp_annotations:
              summary: Job run has failed
              description: &failed_description The status page has its first cause, with the rank and the host.
              runbook: &job_failed_runbook >-
                Read the post-mortem with `gradcoord status --job NAME`. A job that was killed on
                purpose counts too. The alert clears 15 minutes after the job's end.
      - {eval_time: 5m, alertname: GradcoordJobFailed, exp_alerts: *failed}
      - {eval_time: 19m, alertname: GradcoordJobFailed, exp_alerts: *failed}
      - {eval_time: 20m, alertname: GradcoordJobFailed}

  - name: workers that torchrun restarts have not failed, unless it gives up
    interval: 1m
    input_series:
      - series: gradcoord_job_end_time_seconds{job="gc",instance="a",training_job="grows.round-1-0a3f",outcome="failed"}
        values: 0x10
      - series: gradcoord_job_state{job="gc",instance="a",training_job="grows.nodes",state="running"}
        values: 0 1x3 stale
      - series: gradcoord_job_end_time_seconds{job="gc",instance="a",training_job="grows.nodes",outcome="finished"}
        values: _x5 290x5
      - series: gradcoord_job_end_time_seconds{job="gc",instance="a",training_job="dies.round-1-0a3f",outcome="failed"}
        values: 0x10
      - series: gradcoord_job_state{job="gc",instance="a",training_job="dies.nodes",state="running"}
        values: 0x10
    alert_rule_test:
      - eval_time: 4m
        alertname: GradcoordJobFailed
        exp_alerts: &gave_up
          - exp_labels: {severity: warning, job: gc, training_job: dies.round-1-0a3f}
            exp_annotations:
              summary: Job dies.round-1-0a3f has failed
              description: *failed_description
              runbook: *job_failed_runbook
      - {eval_time: 10m, alertname: GradcoordJobFailed, exp_alerts: *gave_up}

  - name: drift fires once, under its job's name, and then clears
    interval: 1m
    input_series:
      - series: gradcoord_job_replica_drifts_total{job="gc",instance="a",training_job="run"}
        values: 0x19 1x20
      - series: gradcoord_refusals_total{job="gc",instance="a",reason="replica"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: GradcoordReplicaDrift}
      - eval_time: 20m
        alertname: GradcoordReplicaDrift
        exp_alerts: &drift
          - exp_labels: {severity: critical, job: gc, training_job: run}
            exp_annotations:
              summary: Replicas differ in job run
              description: &drift_description >-
                Copies of a gradient that should be equal were not. The status page names the
                partition and the ranks.
              runbook: &replica_drift_runbook >-
                From the first step, suspect the layout or a missing all-reduce. Later and on one
                rank, suspect its hardware. If the job has ended, see the status page's recent
                errors.
      - {eval_time: 36m, alertname: GradcoordReplicaDrift}

  - name: drift that is there at the first scrape fires, and outlasts the job
    interval: 1m
    input_series:
      - series: gradcoord_job_replica_drifts_total{job="gc",instance="a",training_job="run"}
        values: _x20 1 stale
    alert_rule_test:
      - {eval_time: 20m, alertname: GradcoordReplicaDrift, exp_alerts: *drift}
      - {eval_time: 30m, alertname: GradcoordReplicaDrift, exp_alerts: *drift}
      - {eval_time: 36m, alertname: GradcoordReplicaDrift}

  - name: drift that ends a job between two scrapes fires
    interval: 1m
    input_series:
      - series: gradcoord_job_replica_drifts_total{job="gc",instance="a",training_job="run"}
        values: 0x4 stale
      - series: gradcoord_refusals_total{job="gc",instance="a",reason="replica"}
        values: 0x4 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: GradcoordReplicaDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: gc}
            exp_annotations:
              summary: Replicas differ in a job that has ended
              description: *drift_description
              runbook: *replica_drift_runbook

  - name: non-finite steps fire, but not those of loss scaling
    interval: 1m
    input_series:
      - series: gradcoord_job_steps_total{job="gc",instance="a",training_job="diverges"}
        values: 0+100x40
      - series: gradcoord_job_nonfinite_steps_total{job="gc",instance="a",training_job="diverges"}
        values: 0x19 50x20
      - series: gradcoord_job_steps_total{job="gc",instance="a",training_job="float16"}
        values: 0+1000x40
      - series: gradcoord_job_nonfinite_steps_total{job="gc",instance="a",training_job="float16"}
        values: 0+1x40
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="diverges",fault="nonfinite"}
        values: -1x19 3x20
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="float16",fault="nonfinite"}
        values: 1x40
    alert_rule_test:
      - {eval_time: 19m, alertname: GradcoordNonFiniteSteps}
      - eval_time: 20m
        alertname: GradcoordNonFiniteSteps
        exp_alerts:
          - exp_labels: {severity: warning, job: gc, training_job: diverges}
            exp_annotations:
              summary: Job diverges has non-finite steps
              description: >-
                Over 1% of its steps in the last 10 minutes met a NaN or an infinity. The last of
                them began on rank 3.
              runbook: &non_finite_steps_runbook >-
                If the status page always names one rank, suspect its data or hardware, and
                otherwise the learning rate or the loss scale. A float16 run may fire this while its
                scale settles.
      - {eval_time: 31m, alertname: GradcoordNonFiniteSteps}

  - name: a non-finite step that is there at the first scrape fires, also with no one origin
    interval: 1m
    input_series:
      - series: gradcoord_job_culprit_rank{job="gc",instance="a",training_job="diverges",fault="nonfinite"}
        values: _x20 -1
      - series: gradcoord_job_start_time_seconds{job="gc",instance="a",training_job="diverges"}
        values: _x20 1190
      - series: gradcoord_job_steps_total{job="gc",instance="a",training_job="diverges"}
        values: _x20 20
      - series: gradcoord_job_nonfinite_steps_total{job="gc",instance="a",training_job="diverges"}
        values: _x20 1
    alert_rule_test:
      - eval_time: 20m
        alertname: GradcoordNonFiniteSteps
        exp_alerts:
          - exp_labels: {severity: warning, job: gc, training_job: diverges}
            exp_annotations:
              summary: Job diverges has non-finite steps
              description: Over 1% of its steps in the last 10 minutes met a NaN or an infinity.
              runbook: *non_finite_steps_runbook

  - name: churn fires in a new job, but not for an old job's past
    interval: 1m
    input_series:
      - series: gradcoord_job_start_time_seconds{job="gc",instance="a",training_job="flaps"}
        values: _x30 1790x30
      - series: gradcoord_job_epochs_total{job="gc",instance="a",training_job="flaps"}
        values: _x30 7x30
      - series: gradcoord_job_start_time_seconds{job="gc",instance="a",training_job="old"}
        values: _x30 0x30
      - series: gradcoord_job_epochs_total{job="gc",instance="a",training_job="old"}
        values: _x30 40x30
    alert_rule_test:
      - {eval_time: 34m, alertname: GradcoordJobChurn}
      - eval_time: 35m
        alertname: GradcoordJobChurn
        exp_alerts:
          - exp_labels: {severity: warning, job: gc, training_job: flaps}
            exp_annotations:
              summary: The members of job flaps keep changing
              description: It has formed 7 epochs in 15 minutes.
              runbook: >-
                The status page's recent errors say which workers were lost. Look for preemption,
                kills for lack of memory, or one bad node.
      - {eval_time: 46m, alertname: GradcoordJobChurn}

  - name: a takeover is quiet, and two standbys or no replicas are not
    interval: 1m
    input_series:
      - series: gradcoord_lease_held{job="gc",instance="a"}
        values: 1 1 0 0 0 0 0 1 stale
      - series: gradcoord_lease_held{job="gc",instance="b"}
        values: 0 0 0 1 1 0 0 0 stale
      - series: gradcoord_lease_held{job="another",instance="c"}
        values: 1x10
    alert_rule_test:
      - {eval_time: 2m, alertname: GradcoordNoLeader}
      - {eval_time: 3m, alertname: GradcoordNoLeader}
      - eval_time: 6m
        alertname: GradcoordNoLeader
        exp_alerts: &no_leader
          - exp_labels: {severity: critical, job: gc}
            exp_annotations: &no_leader_annotations
              summary: No gradcoord coordinator holds the lease
              description: >-
                No job can start or change its members. The coordinators are down, cannot reach
                their store, or cannot be scraped.
              runbook: >-
                Check that the coordinators run and are scraped, and then look in their logs for the
                store's error. A leader without its lease still completes steps.
      - {eval_time: 7m, alertname: GradcoordNoLeader}
      - {eval_time: 9m, alertname: GradcoordNoLeader, exp_alerts: *no_leader}

  - name: a coordinator that was never scraped is no leader
    interval: 1m
    alert_rule_test:
      - eval_time: 1m
        alertname: GradcoordNoLeader
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: *no_leader_annotations}

  - name: store writes that keep failing fire, and one that failed once does not
    interval: 1m
    input_series:
      - series: gradcoord_store_writes_total{job="gc",instance="a",result="error"}
        values: 0 1x9 2+5x10
    alert_rule_test:
      - {eval_time: 8m, alertname: GradcoordStoreWritesFailing}
      - eval_time: 17m
        alertname: GradcoordStoreWritesFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: gc}
            exp_annotations:
              summary: gradcoord cannot write to its store
              description: An epoch starts only once it is stored. The coordinator's log gives the cause.
              runbook: >-
                Look for a full disk, a ResourceQuota or a missing permission. Running epochs go on,
                and the rest resumes by itself once the store works.
