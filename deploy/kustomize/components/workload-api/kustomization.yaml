# Serves the SPIFFE Workload API and Envoy's SDS, as the CSI driver csi.spiffe.io. See docs/spiffe.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - discovery.yaml
  - workload-api.yaml
patches:
  - target: {kind: Deployment, name: issuer}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_DISCOVERY_ADDRESS, value: "[::]:8081"}
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: discovery, containerPort: 8081}
