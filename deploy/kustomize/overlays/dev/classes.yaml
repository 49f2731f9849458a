# The class of volumes of csi.spiffe.io that name none.
apiVersion: secrets.stackable.tech/v1alpha2
kind: SecretClass
metadata:
  name: spiffe
spec:
  policy:
    spiffeTrustDomain: cluster.local
  backend:
    autoTls:
      ca:
        autoGenerate: true
        commonName: cluster.local
        secret: {name: spiffe-ca, namespace: keyrail-system}
        keyGeneration: {ecdsa: {curve: P-256}}
      spiffe:
        jwtIssuer: http://spiffe-discovery.keyrail-system.svc.cluster.local
