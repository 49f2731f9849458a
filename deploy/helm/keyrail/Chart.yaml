apiVersion: v2
name: keyrail
description: Delivers certificates, keytabs and secrets into Pods as CSI volumes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
keywords: [certificates, csi, kerberos, secrets, tls]
