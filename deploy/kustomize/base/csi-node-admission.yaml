# Ties what a csi-node writes to its own node's Pods. Its token names the node. workload-api is held to the same.
# It is known by a permission that its ClusterRole grants, so that the policies hold under any name and namespace.
# No role grants `do-anything`. It tells an administrator's ServiceAccount, which has every verb, from a csi-node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-csi-node-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: from-csi-node
      expression: >-
        (request.userInfo.username.startsWith('system:serviceaccount:') || request.userInfo.username.endsWith('csi-node'))
        && authorizer.group('keyrail.dev').resource('nodes').check('speak-for').allowed()
        && (request.userInfo.username.endsWith('csi-node')
          || !authorizer.group('keyrail.dev').resource('nodes').check('do-anything').allowed())
  variables:
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
    # OpenShift writes these again at every update, whoever makes it.
    - name: platforms
      expression: "['openshift.io/scc', 'security.openshift.io/validated-scc-subject-type']"
  validations:
    - message: a csi-node may change only the Pods of its own node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        == [oldObject.spec.?nodeName.orValue('')]
    - message: a csi-node may change nothing of a Pod but annotations
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?generateName == oldObject.metadata.?generateName
    - message: a csi-node may set or remove only its own annotations
      expression: >-
        variables.before.all(key,
          key in variables.after || key.startsWith('restarter.stackable.tech/expires-at.') || key == 'keyrail.dev/holds')
        && variables.after.all(key,
          key.startsWith('restarter.stackable.tech/expires-at.') || key in ['keyrail.dev/mounted-at', 'keyrail.dev/report']
          || key in ['keyrail.dev/holds', 'keyrail.dev/socket-report', 'keyrail.dev/woken-at'] || key in variables.platforms
          || (key in variables.before && variables.before[key] == variables.after[key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-csi-node-pods
spec:
  policyName: keyrail-csi-node-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-csi-node-events
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: from-csi-node
      expression: >-
        (request.userInfo.username.startsWith('system:serviceaccount:') || request.userInfo.username.endsWith('csi-node'))
        && authorizer.group('keyrail.dev').resource('nodes').check('speak-for').allowed()
        && (request.userInfo.username.endsWith('csi-node')
          || !authorizer.group('keyrail.dev').resource('nodes').check('do-anything').allowed())
  validations:
    - message: a csi-node's Event must be about a Pod, and must name the node that it comes from
      expression: >-
        object.involvedObject.?kind.orValue('') == 'Pod'
        && object.involvedObject.?namespace.orValue('') == request.namespace
        && object.involvedObject.?uid.orValue('') != ''
        && object.metadata.?labels[?'keyrail.dev/from-node'].orValue('') == 'true'
        && object.?source.?component.orValue('') in ['keyrail-csi-node', 'keyrail-workload-api']
        && request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        == [object.?source.?host.orValue('')]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-csi-node-events
spec:
  policyName: keyrail-csi-node-events
  validationActions: [Deny]
---
# A policy sees other objects only as parameters, so this one is run for each Pod of the Event's namespace.
# The label that the policy above demands keeps that cost from all other Events.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-csi-node-event-subjects
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchLabels:
        keyrail.dev/from-node: "true"
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: is-the-subject
      expression: >-
        params.metadata.name == object.involvedObject.?name.orValue('')
        || params.metadata.uid == object.involvedObject.?uid.orValue('')
  validations:
    - message: a csi-node may write Events only about the Pods of its own node
      expression: params.spec.?nodeName.orValue('') == object.source.host
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-csi-node-event-subjects
spec:
  policyName: keyrail-csi-node-event-subjects
  validationActions: [Deny]
  paramRef:
    selector: {}
    parameterNotFoundAction: Deny
