# docker compose -f deploy/compose.yaml up --build
name: lockusher

services:
  # A placeholder for your service, which calls its sidecar at 127.0.0.1:7600.
  app:
    image: curlimages/curl:8.11.1
    command: [sleep, infinity]
    init: true

  lockusher:
    image: lockusher:0.2.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Shares the app's loopback interface, so no other container can connect.
    network_mode: service:app
    environment:
      LOCKUSHER_ZK: zookeeper:2181
      LOCKUSHER_REDIS: redis://redis:6379
      # Keep it equal to mem_limit.
      LOCKUSHER_MAX_MEMORY: 256MiB
    restart: unless-stopped
    stop_grace_period: 30s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 256m

  zookeeper:
    image: zookeeper:3.9
    # Fencing tokens derive from the zxid in this data. Without it they restart from a low value.
    volumes: [zookeeper-data:/data, zookeeper-log:/datalog]

  redis:
    image: redis:7.4
    # A restart must not lose an acknowledged write.
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    volumes: [redis-data:/data]

volumes:
  zookeeper-data:
  zookeeper-log:
  redis-data:
