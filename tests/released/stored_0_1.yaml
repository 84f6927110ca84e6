# What `operate` in stored_0_1.rs stored with dynwatch 0.1 on Kubernetes 1.34.3, less the metadata that the
# server sets anew. Never edit it.
apiVersion: released.test/v1
kind: App
metadata:
  finalizers: [released.test/cleanup, released.dynwatch/all-apps]
  managedFields:
  - apiVersion: released.test/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:status:
        .: {}
        f:conditions: {}
        f:phase: {}
    manager: released/all apps
    operation: Apply
    subresource: status
    time: '2026-12-25T16:37:44Z'
  - apiVersion: released.test/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:finalizers:
          .: {}
          v:"released.dynwatch/all-apps": {}
          v:"released.test/cleanup": {}
    manager: before-first-apply
    operation: Update
    subresource: status
    time: '2026-12-25T16:37:44Z'
  name: shop
  namespace: default
  uid: d2c74f63-a1fe-45f1-a529-ef3bb8ac823b
status:
  conditions:
  - {lastTransitionTime: '2026-12-25T16:37:44Z', message: '', observedGeneration: 1, reason: KindsInstalled, status: 'True',
    type: DependenciesReady}
  - {lastTransitionTime: '2026-12-25T16:37:44Z', message: '', observedGeneration: 1, reason: ChildrenReady, status: 'True',
    type: Ready}
  phase: Running
---
apiVersion: v1
data: {dropped: '1', kept: '1'}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:dropped: {}
        f:kept: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:ownerReferences:
          k:{"uid":"d2c74f63-a1fe-45f1-a529-ef3bb8ac823b"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-25T16:37:44Z'
  name: near
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: d2c74f63-a1fe-45f1-a529-ef3bb8ac823b}
---
apiVersion: v1
data: {dropped: '1', kept: '1'}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/all apps, dynwatch/owner-uid: d2c74f63-a1fe-45f1-a529-ef3bb8ac823b,
    operator-sdk/primary-resource: default/shop, operator-sdk/primary-resource-type: App.released.test}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:dropped: {}
        f:kept: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/owner-uid: {}
          f:operator-sdk/primary-resource: {}
          f:operator-sdk/primary-resource-type: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-25T16:37:44Z'
  name: far
  namespace: kube-public
---
apiVersion: v1
data: {dropped: '1', kept: '1'}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: shared}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:dropped: {}
        f:kept: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:ownerReferences:
          k:{"uid":"d2c74f63-a1fe-45f1-a529-ef3bb8ac823b"}: {}
    manager: released/all apps/d2c74f63-a1fe-45f1-a529-ef3bb8ac823b
    operation: Apply
    time: '2026-12-25T16:37:44Z'
  name: shared
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, kind: App, name: shop, uid: d2c74f63-a1fe-45f1-a529-ef3bb8ac823b}
---
apiVersion: v1
data: {dropped: '1', kept: '1'}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:dropped: {}
        f:kept: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-25T16:37:44Z'
  name: unowned
  namespace: default
---
apiVersion: v1
data: {dropped: '1', kept: '1'}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:dropped: {}
        f:kept: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:ownerReferences:
          k:{"uid":"d2c74f63-a1fe-45f1-a529-ef3bb8ac823b"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-25T16:37:44Z'
  name: pruned
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: d2c74f63-a1fe-45f1-a529-ef3bb8ac823b}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  managedFields:
  - apiVersion: coordination.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:spec:
        f:acquireTime: {}
        f:holderIdentity: {}
        f:leaseDurationSeconds: {}
        f:leaseTransitions: {}
        f:renewTime: {}
    manager: unknown
    operation: Update
    time: '2026-12-25T16:37:44Z'
  name: released
  namespace: default
spec: {acquireTime: '2026-12-25T16:37:44.178323Z', holderIdentity: released_e1c5c154f9d841a9, leaseDurationSeconds: 4,
  leaseTransitions: 0, renewTime: '2026-12-25T16:37:44.178323Z'}
