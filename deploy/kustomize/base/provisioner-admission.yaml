# RBAC can only allow every change to a Node, or none.
# The provisioner is known as a csi-node is in csi-node-admission.yaml: by a permission that its ClusterRole grants.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-provisioner-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-provisioner
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('nodes').check('lift-startup-taints').allowed()
        && (request.userInfo.username.endsWith('provisioner')
          || !authorizer.group('keyrail.dev').resource('nodes').check('do-anything').allowed())
  variables:
    - name: ours
      expression: "['keyrail.dev/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/keyrail-not-ready']"
  validations:
    - message: the provisioner may only remove Keyrail's start-up taints
      expression: >-
        object.spec.?taints.orValue([])
        == oldObject.spec.?taints.orValue([]).filter(taint, !(taint.key in variables.ours))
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
  name: keyrail-provisioner-nodes
spec:
  policyName: keyrail-provisioner-nodes
  validationActions: [Deny]
