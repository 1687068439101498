# `make site` builds the manual into site/. ops/manual.py adds the pages that are outside docs/.
site_name: duly
strict: true
use_directory_urls: false
hooks: [ops/reference.py, ops/manual.py]
exclude_docs: __pycache__

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host
  navigation_depth: 2
extra_css: [manual.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Get started:
      - What duly is: index.md
      - tutorial.md
      - comparison.md
  - Schedule jobs:
      - jobs.md
      - patterns.md
      - reports.md
      - events.md
      - simulate.md
      - catalogue.md
  - Write workflows:
      - flows.md
      - functions.md
      - inside-steps.md
      - testing.md
  - Use models:
      - models.md
      - spending.md
      - agents.md
  - Reach people:
      - delivery.md
      - chat.md
  - Call duly from other programs:
      - client.md
      - api.md
      - mcp.md
  - Bring what you have:
      - moving.md
      - celery.md
      - durable-apps.md
  - Run it in production:
      - operations.md
      - dashboard.md
      - monitoring.md
      - history.md
      - hosts.md
      - secrets.md
      - Upgrading: CHANGELOG.md
  - Look things up:
      - reference.md
      - guarantees.md
      - performance.md
  - Extend and contribute:
      - plugins.md
      - architecture.md
      - CONTRIBUTING.md
      - SECURITY.md
