# This workspace on one host. docs/hosts.md has more.
# At a deploy, old workers get 15 minutes to finish their steps. Workers serve the queue `celery`: add
# -Q to their command for others.
#
#   echo "REDIS_PASSWORD=$(openssl rand -hex 24)" >> .env
#   echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" >> .env
#   docker compose up --build --detach --scale worker=3
#   docker compose exec web duly dashboard --url http://127.0.0.1:8040

x-duly: &duly
  build:
    context: .
    dockerfile: ops/Dockerfile
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: .env
  environment:
    DULY_REDIS_URL: redis://:${REDIS_PASSWORD:?Add a REDIS_PASSWORD of letters and digits to .env}@redis:6379/0
    DULY_HISTORY_URL: postgresql://duly:${POSTGRES_PASSWORD:?Add a POSTGRES_PASSWORD of letters and digits to .env}@postgres:5432/duly
    # The containers share the volumes below, so any of them can go on with another's capsule.
    DULY_HOST: compose
  volumes:
    - state:/workspace/.duly
    - reports:/workspace/reports
    - memory:/workspace/memory
    - drafts:/workspace/drafts
  depends_on:
    redis:
      condition: service_healthy
    postgres:
      condition: service_started # work goes on without it, and finished runs wait in Redis

services:
  redis:
    image: redis:7.2-alpine
    restart: unless-stopped
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?Add a REDIS_PASSWORD of letters and digits to .env}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --save
      - ""
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - ledger:/data
    healthcheck:
      test: [CMD-SHELL, "redis-cli -h redis -p 6379 ping | grep -q PONG"]
      interval: 5s
      start_period: 2m

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: duly
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - history:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, -h, postgres, -p, "5432", -U, duly]
      interval: 5s

  worker:
    <<: *duly
    command: [celery, -A, workers, worker, --loglevel, INFO]
    stop_grace_period: 15m # a step's default time limit
    healthcheck:
      test: [CMD-SHELL, 'celery -A workers inspect ping --timeout 10 -d "celery@$$(hostname)"']
      interval: 1m
      timeout: 30s

  beat:
    <<: *duly
    command: [celery, -A, workers, beat, --loglevel, INFO]
    healthcheck:
      test: [CMD-SHELL, 'duly status --json | grep -q ''"beat": true''']
      interval: 1m
      timeout: 30s

  web:
    <<: *duly
    command: [duly, web, --host, 0.0.0.0, --port, "8040"]
    ports:
      - 127.0.0.1:8040:8040
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8040/healthz"]
      interval: 15s
      start_period: 1m

volumes:
  ledger:
  history:
  state:
  reports:
  memory:
  drafts:
