apiVersion: v1
kind: Pod
metadata:
  name: NAME
  namespace: default
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: localhost/openssl:dev
      command: [sleep, infinity]
      volumeMounts:
        - {name: inline, mountPath: /inline}
        - {name: claimed, mountPath: /claimed}
  volumes:
    - name: inline
      csi:
        driver: secrets.stackable.tech
        volumeAttributes:
          secrets.stackable.tech/class: CLASS
          secrets.stackable.tech/scope: service=web
    - name: claimed
      ephemeral:
        volumeClaimTemplate:
          metadata:
            annotations:
              secrets.stackable.tech/class: CLASS
              secrets.stackable.tech/scope: service=web
          spec:
            storageClassName: secrets.stackable.tech
            accessModes: [ReadWriteOnce]
            resources:
              requests:
                storage: "1"
