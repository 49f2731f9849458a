# Serves the bundles of classes with publishBundle to other clusters, over HTTPS. See docs/clusters.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
patches:
  - target: {kind: Deployment, name: issuer}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_BUNDLE_ADDRESS, value: "[::]:8444"}
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: bundles, containerPort: 8444}
