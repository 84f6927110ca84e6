# What `operate` in stored_0_2.rs stored with dynwatch 0.2 on Kubernetes 1.34.3, less the metadata and the status that
# the server sets anew. The CRD had a second version before. The CA was made for this file, and nothing trusts it.
# Never edit it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations: {dynwatch/dropped-version: 'true', dynwatch/release: 2.0.0}
  managedFields:
  - apiVersion: apiextensions.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:spec:
        f:group: {}
        f:names:
          f:kind: {}
          f:plural: {}
        f:scope: {}
    manager: testkit
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  - apiVersion: apiextensions.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:status:
        f:acceptedNames:
          f:kind: {}
          f:listKind: {}
          f:plural: {}
          f:singular: {}
        f:conditions:
          k:{"type":"Established"}:
            .: {}
            f:lastTransitionTime: {}
            f:message: {}
            f:reason: {}
            f:status: {}
            f:type: {}
          k:{"type":"NamesAccepted"}:
            .: {}
            f:lastTransitionTime: {}
            f:message: {}
            f:reason: {}
            f:status: {}
            f:type: {}
    manager: kube-apiserver
    operation: Update
    subresource: status
    time: '2026-12-29T05:13:56Z'
  - apiVersion: apiextensions.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:annotations:
          .: {}
          f:dynwatch/dropped-version: {}
          f:dynwatch/release: {}
      f:spec:
        f:versions: {}
    manager: released
    operation: Update
    time: '2026-12-29T05:13:56Z'
  name: apps.released.test
spec:
  conversion: {strategy: None}
  group: released.test
  names: {kind: App, listKind: AppList, plural: apps, singular: app}
  scope: Namespaced
  versions:
  - name: v1
    schema:
      openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: released.test/v1
kind: App
metadata:
  annotations: {kinds.released.dynwatch/all-apps: Secret}
  name: shop
  namespace: default
  uid: 90f3ab01-d1db-4e7e-93f1-9c2fda150445
---
apiVersion: released.test/v1
kind: App
metadata: {name: longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong, namespace: default,
  uid: 54dd5c03-2fc2-4516-926a-3cb721616d8e}
---
apiVersion: v1
data: {longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong: edited, own: kept,
  shop: edited, world: edited}
kind: ConfigMap
metadata:
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong: {}
    manager: dynwatch/edit/released/all apps/App/default/longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglon~977b45466c6c1a1f
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:shop: {}
    manager: dynwatch/edit/released/all apps/App/default/shop
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:world: {}
    manager: dynwatch/edit/released/world
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:own: {}
    manager: testkit
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: theirs
  namespace: default
---
apiVersion: v1
data: {a: first, b: first}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:a: {}
        f:b: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:ownerReferences:
          k:{"uid":"90f3ab01-d1db-4e7e-93f1-9c2fda150445"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: once
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 90f3ab01-d1db-4e7e-93f1-9c2fda150445}
---
apiVersion: v1
data: {a: first, b: first}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:a: {}
        f:b: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:ownerReferences:
          k:{"uid":"90f3ab01-d1db-4e7e-93f1-9c2fda150445"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: initial
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 90f3ab01-d1db-4e7e-93f1-9c2fda150445}
---
apiVersion: v1
kind: Secret
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  labels: {released.dynwatch/all-apps: 90f3ab01-d1db-4e7e-93f1-9c2fda150445}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:labels:
          f:released.dynwatch/all-apps: {}
        f:ownerReferences:
          k:{"uid":"90f3ab01-d1db-4e7e-93f1-9c2fda150445"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: named
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 90f3ab01-d1db-4e7e-93f1-9c2fda150445}
type: Opaque
---
apiVersion: v1
data: {authorities.json: eyJjdXJyZW50Ijp7ImNlcnRpZmljYXRlIjoiLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tXG5NSUlCd1RDQ0FVYWdBd0lCQWdJVURWSjAwMFJ1eE91MjJ3cS9lN3RlN255RjBZSXdDZ1lJS29aSXpqMEVBd013XG5IakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEUVRBZUZ3MHlOakV5TWpnd05URXpOVFphXG5GdzAwTmpFeU1qUXdOVEV6TlRaYU1CNHhIREFhQmdOVkJBTU1FMlI1Ym5kaGRHTm9JSGRsWW1odmIyc2dRMEV3XG5kakFRQmdjcWhrak9QUUlCQmdVcmdRUUFJZ05pQUFRZ2lQUmxpU292TEgzR0kzYVZSSGY3RzVheG96UFBvNmdTXG51eWFsZnNnc25ERmhueXdVU1dYWHpQbmdXcmNqcnhNUkw3N0VUdHJtZWdvM0Q3T2RsQnpSSHVpeElQQ1QxY3QxXG5MNlBRbEVXc0trQnB1ak9sTitVbTZwdnd3S2V6eFNTalJUQkRNQTRHQTFVZER3RUIvd1FFQXdJQ0JEQWRCZ05WXG5IUTRFRmdRVS9DWWdBaHpmSjg3Y0F4UHp5WitLcUJjVTFmMHdFZ1lEVlIwVEFRSC9CQWd3QmdFQi93SUJBREFLXG5CZ2dxaGtqT1BRUURBd05wQURCbUFqRUE0T1RrZVNiTlo3MXVxV3RsVkZDNHlkN2ZWcm5zN2dRMmdZK3JJOE9zXG5MYU9yVHRnaUNlaWFTK21IRGsxKzZySUtBakVBMmFwdUp2ekIrRndBRVlqbkdqYmJEMHlicWUrdS90UTc0RmliXG5ETW8xL1dUc3RTS1A1Qk5WSzArRmNuc2NPZFF6XG4tLS0tLUVORCBDRVJUSUZJQ0FURS0tLS0tXG4iLCJrZXkiOiItLS0tLUJFR0lOIFBSSVZBVEUgS0VZLS0tLS1cbk1JRzJBZ0VBTUJBR0J5cUdTTTQ5QWdFR0JTdUJCQUFpQklHZU1JR2JBZ0VCQkRCZ1VRcHVVc3Bwdjk2ckVXQkVcbnZsa2tZMVBFL1Avb2FHV3ZsQStEZWdtc21MbWtSYnNySUZYRDZNQUlFRktUYzhLaFpBTmlBQVFnaVBSbGlTb3ZcbkxIM0dJM2FWUkhmN0c1YXhvelBQbzZnU3V5YWxmc2dzbkRGaG55d1VTV1hYelBuZ1dyY2pyeE1STDc3RVR0cm1cbmVnbzNEN09kbEJ6Ukh1aXhJUENUMWN0MUw2UFFsRVdzS2tCcHVqT2xOK1VtNnB2d3dLZXp4U1E9XG4tLS0tLUVORCBQUklWQVRFIEtFWS0tLS0tXG4iLCJjcmVhdGVkIjoxNzk4NTIxMjM2LCJleHBpcmVzIjoyNDI5MjQxMjM2fSwibmV4dCI6bnVsbCwidHJ1c3RlZFNpbmNlIjpudWxsLCJwcmV2aW91cyI6bnVsbH0=,
  ca.crt: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3VENDQVVhZ0F3SUJBZ0lVRFZKMDAwUnV4T3UyMndxL2U3dGU3bnlGMFlJd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWVGdzB5TmpFeU1qZ3dOVEV6TlRaYQpGdzAwTmpFeU1qUXdOVEV6TlRaYU1CNHhIREFhQmdOVkJBTU1FMlI1Ym5kaGRHTm9JSGRsWW1odmIyc2dRMEV3CmRqQVFCZ2NxaGtqT1BRSUJCZ1VyZ1FRQUlnTmlBQVFnaVBSbGlTb3ZMSDNHSTNhVlJIZjdHNWF4b3pQUG82Z1MKdXlhbGZzZ3NuREZobnl3VVNXWFh6UG5nV3JjanJ4TVJMNzdFVHRybWVnbzNEN09kbEJ6Ukh1aXhJUENUMWN0MQpMNlBRbEVXc0trQnB1ak9sTitVbTZwdnd3S2V6eFNTalJUQkRNQTRHQTFVZER3RUIvd1FFQXdJQ0JEQWRCZ05WCkhRNEVGZ1FVL0NZZ0FoemZKODdjQXhQenlaK0txQmNVMWYwd0VnWURWUjBUQVFIL0JBZ3dCZ0VCL3dJQkFEQUsKQmdncWhrak9QUVFEQXdOcEFEQm1BakVBNE9Ua2VTYk5aNzF1cVd0bFZGQzR5ZDdmVnJuczdnUTJnWStySThPcwpMYU9yVHRnaUNlaWFTK21IRGsxKzZySUtBakVBMmFwdUp2ekIrRndBRVlqbkdqYmJEMHlicWUrdS90UTc0RmliCkRNbzEvV1RzdFNLUDVCTlZLMCtGY25zY09kUXoKLS0tLS1FTkQgQ0VSVElGSUNBVEUtLS0tLQo=}
kind: Secret
metadata:
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:authorities.json: {}
        f:ca.crt: {}
    manager: released
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: released-webhook-ca
  namespace: default
type: Opaque
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  managedFields:
  - apiVersion: admissionregistration.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:webhooks:
        k:{"name":"serviceaccounts.v1.core"}:
          .: {}
          f:admissionReviewVersions: {}
          f:clientConfig:
            f:caBundle: {}
            f:service:
              f:name: {}
              f:namespace: {}
              f:path: {}
              f:port: {}
          f:failurePolicy: {}
          f:name: {}
          f:namespaceSelector: {}
          f:objectSelector: {}
          f:rules: {}
          f:sideEffects: {}
          f:timeoutSeconds: {}
    manager: released
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: released.default
webhooks:
- admissionReviewVersions: [v1]
  clientConfig:
    caBundle: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3VENDQVVhZ0F3SUJBZ0lVRFZKMDAwUnV4T3UyMndxL2U3dGU3bnlGMFlJd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWVGdzB5TmpFeU1qZ3dOVEV6TlRaYQpGdzAwTmpFeU1qUXdOVEV6TlRaYU1CNHhIREFhQmdOVkJBTU1FMlI1Ym5kaGRHTm9JSGRsWW1odmIyc2dRMEV3CmRqQVFCZ2NxaGtqT1BRSUJCZ1VyZ1FRQUlnTmlBQVFnaVBSbGlTb3ZMSDNHSTNhVlJIZjdHNWF4b3pQUG82Z1MKdXlhbGZzZ3NuREZobnl3VVNXWFh6UG5nV3JjanJ4TVJMNzdFVHRybWVnbzNEN09kbEJ6Ukh1aXhJUENUMWN0MQpMNlBRbEVXc0trQnB1ak9sTitVbTZwdnd3S2V6eFNTalJUQkRNQTRHQTFVZER3RUIvd1FFQXdJQ0JEQWRCZ05WCkhRNEVGZ1FVL0NZZ0FoemZKODdjQXhQenlaK0txQmNVMWYwd0VnWURWUjBUQVFIL0JBZ3dCZ0VCL3dJQkFEQUsKQmdncWhrak9QUVFEQXdOcEFEQm1BakVBNE9Ua2VTYk5aNzF1cVd0bFZGQzR5ZDdmVnJuczdnUTJnWStySThPcwpMYU9yVHRnaUNlaWFTK21IRGsxKzZySUtBakVBMmFwdUp2ekIrRndBRVlqbkdqYmJEMHlicWUrdS90UTc0RmliCkRNbzEvV1RzdFNLUDVCTlZLMCtGY25zY09kUXoKLS0tLS1FTkQgQ0VSVElGSUNBVEUtLS0tLQo=
    service: {name: hooks, namespace: default, path: /validate--v1-serviceaccount, port: 43215}
  failurePolicy: Fail
  matchPolicy: Equivalent
  name: serviceaccounts.v1.core
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: [default, kube-system]
  objectSelector:
    matchExpressions:
    - {key: hooked, operator: Exists}
  rules:
  - apiGroups: ['']
    apiVersions: [v1]
    operations: [CREATE, UPDATE]
    resources: [serviceaccounts]
    scope: '*'
  sideEffects: NoneOnDryRun
  timeoutSeconds: 10
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  managedFields:
  - apiVersion: admissionregistration.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:webhooks:
        k:{"name":"serviceaccounts.v1.core"}:
          .: {}
          f:admissionReviewVersions: {}
          f:clientConfig:
            f:caBundle: {}
            f:service:
              f:name: {}
              f:namespace: {}
              f:path: {}
              f:port: {}
          f:failurePolicy: {}
          f:name: {}
          f:namespaceSelector: {}
          f:objectSelector: {}
          f:rules: {}
          f:sideEffects: {}
          f:timeoutSeconds: {}
    manager: released
    operation: Apply
    time: '2026-12-29T05:13:56Z'
  name: released.default
webhooks:
- admissionReviewVersions: [v1]
  clientConfig:
    caBundle: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3VENDQVVhZ0F3SUJBZ0lVRFZKMDAwUnV4T3UyMndxL2U3dGU3bnlGMFlJd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWVGdzB5TmpFeU1qZ3dOVEV6TlRaYQpGdzAwTmpFeU1qUXdOVEV6TlRaYU1CNHhIREFhQmdOVkJBTU1FMlI1Ym5kaGRHTm9JSGRsWW1odmIyc2dRMEV3CmRqQVFCZ2NxaGtqT1BRSUJCZ1VyZ1FRQUlnTmlBQVFnaVBSbGlTb3ZMSDNHSTNhVlJIZjdHNWF4b3pQUG82Z1MKdXlhbGZzZ3NuREZobnl3VVNXWFh6UG5nV3JjanJ4TVJMNzdFVHRybWVnbzNEN09kbEJ6Ukh1aXhJUENUMWN0MQpMNlBRbEVXc0trQnB1ak9sTitVbTZwdnd3S2V6eFNTalJUQkRNQTRHQTFVZER3RUIvd1FFQXdJQ0JEQWRCZ05WCkhRNEVGZ1FVL0NZZ0FoemZKODdjQXhQenlaK0txQmNVMWYwd0VnWURWUjBUQVFIL0JBZ3dCZ0VCL3dJQkFEQUsKQmdncWhrak9QUVFEQXdOcEFEQm1BakVBNE9Ua2VTYk5aNzF1cVd0bFZGQzR5ZDdmVnJuczdnUTJnWStySThPcwpMYU9yVHRnaUNlaWFTK21IRGsxKzZySUtBakVBMmFwdUp2ekIrRndBRVlqbkdqYmJEMHlicWUrdS90UTc0RmliCkRNbzEvV1RzdFNLUDVCTlZLMCtGY25zY09kUXoKLS0tLS1FTkQgQ0VSVElGSUNBVEUtLS0tLQo=
    service: {name: hooks, namespace: default, path: /mutate--v1-serviceaccount, port: 43215}
  failurePolicy: Fail
  matchPolicy: Equivalent
  name: serviceaccounts.v1.core
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: [default, kube-system]
  objectSelector:
    matchExpressions:
    - {key: hooked, operator: Exists}
  reinvocationPolicy: Never
  rules:
  - apiGroups: ['']
    apiVersions: [v1]
    operations: [CREATE, UPDATE]
    resources: [serviceaccounts]
    scope: '*'
  sideEffects: NoneOnDryRun
  timeoutSeconds: 10
