# Prometheus alert rules for duly. They expect the scrape job to be named "duly".
groups:
  - name: duly
    rules:
      - alert: DulyDown
        expr: up{job="duly"} == 0 or absent(up{job="duly"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: /metrics does not answer. Run `duly status`.

      - alert: DulyLedgerDown
        expr: duly_ledger_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Redis does not answer, so nothing runs. Run `duly doctor`.

      - alert: DulyNoScheduler
        expr: duly_scheduler_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No scheduler is running, so no job fires. Start `duly up` or `celery beat`.

      - alert: DulyNoWorkers
        expr: duly_workers == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is running. Start `duly up` or `celery worker`.

      - alert: DulyWorkUnserved
        expr: duly_steps_unserved > 0 unless ignoring (queue) duly_workers == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No worker can take the steps on the queue "{{ $labels.queue }}". Run `duly status`.

      - alert: DulyJobFailing
        expr: duly_job_trouble{state=~"failing|undelivered|off"}
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} is {{ $labels.state }}. Run `duly why {{ $labels.name }}`."

      - alert: DulyJobOverdue
        expr: duly_job_trouble{state="overdue"} unless ignoring (name, state) (duly_scheduler_up == 0 or duly_workers == 0)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} is overdue. Run `duly why {{ $labels.name }}`."

      - alert: DulySlotsMissed
        expr: duly_job_trouble{state="missed"}
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has missed slots. Run `duly why {{ $labels.name }}`."

      - alert: DulyBudgetNearlySpent
        expr: duly_spend_dollars > 0.8 * duly_budget_dollars
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 80% of the budget for this {{ $labels.period }} is spent. Run `duly costs`.

      - alert: DulyInboxWaiting
        expr: duly_inbox_items > 0
        for: 24h
        labels: { severity: info }
        annotations:
          summary: The inbox has not been empty for a day. Run `duly inbox`.
