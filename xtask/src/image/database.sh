#!/bin/sh
# Stands in for Spilo: starts Patroni from the variables that postgres-operator sets.
set -eu
cd /tmp
programs=$(dirname /usr/lib/postgresql/*/bin/initdb | tail -n 1)
openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db -keyout key -out crt
chmod 600 key
cat >patroni.yaml <<END
scope: $SCOPE
name: $(hostname)
kubernetes:
  namespace: $POD_NAMESPACE
  labels: $KUBERNETES_LABELS
  scope_label: $KUBERNETES_SCOPE_LABEL
  role_label: $KUBERNETES_ROLE_LABEL
restapi: {listen: "0.0.0.0:8008", connect_address: "$POD_IP:8008"}
bootstrap:
  dcs: {ttl: 300, retry_timeout: 60, loop_wait: 2}
  initdb: [no-sync, {encoding: UTF8}, {locale: C}]
  post_init: $programs/psql -c "create role admin createdb"
  pg_hba: ["local all all trust", "host all all 0.0.0.0/0 md5"]
postgresql:
  listen: "0.0.0.0:5432"
  connect_address: "$POD_IP:5432"
  data_dir: /tmp/data
  pgpass: /tmp/pgpass
  bin_dir: $programs
  authentication:
    superuser: {username: $PGUSER_SUPERUSER, password: "$PGPASSWORD_SUPERUSER"}
    replication: {username: $PGUSER_STANDBY, password: "$PGPASSWORD_STANDBY"}
  parameters: {ssl: "on", ssl_cert_file: /tmp/crt, ssl_key_file: /tmp/key, unix_socket_directories: /tmp, fsync: "off"}
END
exec /usr/bin/patroni patroni.yaml
