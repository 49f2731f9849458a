# RBAC can only allow store-sync every token of a namespace, or none.
# It is known by a permission that its ClusterRole grants, as in csi-node-admission.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-secret-sync-tokens
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts/token], operations: [CREATE]}
  matchConditions:
    - name: from-store-sync
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('stores').check('log-in').allowed()
        && (request.userInfo.username.endsWith('store-sync')
        || !authorizer.group('keyrail.dev').resource('stores').check('do-anything').allowed())
  variables:
    - name: audiences
      expression: object.spec.?audiences.orValue([])
  validations:
    - message: store-sync gets no token in kube-system or in Keyrail's namespace
      expression: "!(request.namespace in ['kube-system', request.userInfo.username.split(':')[2]])"
    - message: store-sync may ask only for a token of ten minutes, for one audience
      expression: variables.audiences.size() == 1 && object.spec.?expirationSeconds.orValue(3600) <= 600
    # An API server's own audience is its issuer's URL, or one of these words.
    - message: store-sync gets no token that the API server or Keyrail could accept
      expression: >-
        variables.audiences.all(it, !it.contains('keyrail') && !it.contains('kubernetes')
        && !(it in ['', 'api', 'k3s', 'rke2', 'unknown'])
        && (!it.matches('^"?https?://') || it.startsWith('https://iam.googleapis.com/')))
    - messageExpression: >-
        'the audience ' + variables.audiences[0] + ' is not listed. An administrator can add it to the resourceNames of the ClusterRole keyrail-secret-sync'
      expression: >-
        variables.audiences.size() != 1
        || authorizer.group('keyrail.dev').resource('audiences').name(variables.audiences[0]).check('request').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-secret-sync-tokens
spec:
  policyName: keyrail-secret-sync-tokens
  validationActions: [Deny]
---
# The control plane would fill such a Secret with a token that lasts for ever.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-secret-sync-secrets
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: of-a-token
      expression: object.?type.orValue('') == 'kubernetes.io/service-account-token'
    - name: from-store-sync
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('stores').check('log-in').allowed()
        && (request.userInfo.username.endsWith('store-sync')
        || !authorizer.group('keyrail.dev').resource('stores').check('do-anything').allowed())
  validations:
    - message: store-sync writes no Secret of the type service-account-token
      expression: "false"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-secret-sync-secrets
spec:
  policyName: keyrail-secret-sync-secrets
  validationActions: [Deny]
---
# A SecretSync must give nobody more than a Pod would.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-secret-sync-authors
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [secret-sync.x-k8s.io], apiVersions: ["*"], resources: [secretsyncs], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: changes-the-spec
      expression: oldObject == null || object.spec != oldObject.spec
  validations:
    - message: a SecretSync can log in as any ServiceAccount of its namespace, so only those who may create Pods or Deployments there may write one
      reason: Forbidden
      expression: >-
        authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
        || authorizer.group('apps').resource('deployments').namespace(request.namespace).check('create').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-secret-sync-authors
spec:
  policyName: keyrail-secret-sync-authors
  validationActions: [Deny]
