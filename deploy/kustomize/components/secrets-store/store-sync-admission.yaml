# RBAC can only allow every change to a Node, or none.
# store-sync is known as a csi-node is in base/csi-node-admission.yaml: by a permission that its ClusterRole grants.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-store-sync-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-store-sync
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('nodes').check('untaint').allowed()
        && (request.userInfo.username.endsWith('store-sync')
          || !authorizer.group('keyrail.dev').resource('nodes').check('do-anything').allowed())
  validations:
    - message: store-sync may only remove the taint keyrail.dev/not-ready
      expression: >-
        object.spec.?taints.orValue([])
        == oldObject.spec.?taints.orValue([]).filter(taint, taint.key != 'keyrail.dev/not-ready')
        && object.spec.?unschedulable == oldObject.spec.?unschedulable
        && object.spec.?podCIDRs == oldObject.spec.?podCIDRs
        && object.spec.?providerID == oldObject.spec.?providerID
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-store-sync-nodes
spec:
  policyName: keyrail-store-sync-nodes
  validationActions: [Deny]
