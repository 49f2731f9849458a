apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: secrets-store.csi.k8s.io
  labels:
    # Without it, OpenShift admits inline volumes only in privileged namespaces.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Ephemeral]
  # Each repeated call brings fresh credentials for rotation.
  requiresRepublish: true
  # AWS's and Azure's providers need these. Those of Vault, OpenBao and GCP can mint their own.
  tokenRequests:
    - audience: sts.amazonaws.com
    - audience: pods.eks.amazonaws.com
    - audience: api://AzureADTokenExchange
    - audience: api://AKSIdentityBinding
