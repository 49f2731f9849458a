apiVersion: v1
kind: Service
metadata:
  name: server
spec:
  selector:
    app.kubernetes.io/name: server
  ports:
    - name: https
      port: 8443
---
apiVersion: v1
kind: Pod
metadata:
  name: server
  labels:
    app.kubernetes.io/name: server
spec:
  serviceAccountName: demo
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: server
      image: localhost/openssl:dev
      command:
        - openssl
        - s_server
        - -accept=8443
        - -www
        - -cert=/tls/tls.crt
        - -key=/tls/tls.key
        # Demand a client certificate, and refuse one that this CA did not sign.
        - -Verify=2
        - -verify_return_error
        - -CAfile=/tls/ca.crt
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: tls
          mountPath: /tls
  volumes:
    # A claim-backed volume, as Stackable's operators write them.
    - name: tls
      ephemeral:
        volumeClaimTemplate:
          metadata:
            annotations:
              secrets.stackable.tech/class: tls
              secrets.stackable.tech/scope: service=server
          spec:
            storageClassName: secrets.stackable.tech
            accessModes: [ReadWriteOnce]
            resources:
              requests:
                storage: "1"
