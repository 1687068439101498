# promtool test rules ops/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: all is well
    interval: 1m
    input_series:
      - { series: 'up{job="duly"}', values: 1x30 }
      - { series: duly_ledger_up, values: 1x30 }
      - { series: duly_workers, values: 2x30 }
      - { series: duly_scheduler_up, values: 1x30 }
      - { series: duly_inbox_items, values: 1x30 }
      - { series: 'duly_spend_dollars{period="day"}', values: 19x30 }
      - { series: 'duly_budget_dollars{period="day"}', values: 25x30 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: [] }

  - name: jobs are in trouble
    interval: 1m
    input_series:
      - { series: 'up{job="duly"}', values: 1x30 }
      - { series: duly_workers, values: 2x30 }
      - { series: duly_scheduler_up, values: 1x30 }
      - { series: 'duly_steps_unserved{queue="gpu"}', values: 4x30 }
      - { series: 'duly_job_trouble{name="a",state="overdue"}', values: 1x30 }
      - { series: 'duly_job_trouble{name="b",state="failing"}', values: 1x30 }
      - { series: 'duly_job_trouble{name="c",state="missed"}', values: 1x30 }
      - { series: 'duly_spend_dollars{period="day"}', values: 21x30 }
      - { series: 'duly_budget_dollars{period="day"}', values: 25x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="DulyBudgetNearlySpent"}', value: 1 }
          - { labels: '{alertname="DulyJobFailing"}', value: 1 }
          - { labels: '{alertname="DulyJobOverdue"}', value: 1 }
          - { labels: '{alertname="DulySlotsMissed"}', value: 1 }
          - { labels: '{alertname="DulyWorkUnserved"}', value: 1 }

  - name: a stopped process is one alert, and not one for each job
    interval: 1m
    input_series:
      - { series: 'up{job="duly"}', values: 1x30 }
      - { series: duly_workers, values: 0x30 }
      - { series: duly_scheduler_up, values: 0x30 }
      - { series: 'duly_steps_unserved{queue="gpu"}', values: 4x30 }
      - { series: 'duly_job_trouble{name="a",state="overdue"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="DulyNoScheduler"}', value: 1 }
          - { labels: '{alertname="DulyNoWorkers"}', value: 1 }
