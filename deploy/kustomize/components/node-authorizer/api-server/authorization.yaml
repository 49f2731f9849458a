# For kube-apiserver's --authorization-config, which replaces --authorization-mode.
apiVersion: apiserver.config.k8s.io/v1
kind: AuthorizationConfiguration
authorizers:
  - {type: Node, name: node}
  - type: Webhook
    name: keyrail
    webhook:
      subjectAccessReviewVersion: v1
      matchConditionSubjectAccessReviewVersion: v1
      timeout: 3s
      unauthorizedTTL: 1s
      # Only the node drivers' reads of Pods are sent there, so only they are denied while it is down.
      failurePolicy: Deny
      matchConditions:
        - expression: >-
            request.user in ['system:serviceaccount:keyrail-system:csi-node', 'system:serviceaccount:keyrail-system:workload-api']
        - expression: >-
            has(request.resourceAttributes) && request.resourceAttributes.resource == 'pods'
            && request.resourceAttributes.verb in ['get', 'list', 'watch']
      connectionInfo:
        type: KubeConfigFile
        kubeConfigFile: /etc/kubernetes/keyrail/webhook.yaml
  - {type: RBAC, name: rbac}
