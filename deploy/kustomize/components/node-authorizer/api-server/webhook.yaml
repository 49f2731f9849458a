apiVersion: v1
kind: Config
current-context: keyrail
clusters:
  - name: keyrail
    cluster: {server: "http://127.0.0.1:9446/authorize"}
contexts:
  - name: keyrail
    context: {cluster: keyrail}
