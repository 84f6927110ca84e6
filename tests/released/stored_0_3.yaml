# What `operate` in stored_0_3.rs stored with dynwatch 0.3 on Kubernetes 1.34.3, less the metadata and the status that
# the server sets anew. A placeholder stands for the UID of `kube-system`. Never edit it.
apiVersion: released.test/v1
kind: App
metadata:
  annotations: {clusters.released.dynwatch/apps: edge@the-clusters-uid~25ecd7d31bacf4fb=ServiceAccount, elsewhere.released.dynwatch/apps: 'true',
    kinds.released.dynwatch/apps: PodTemplate}
  finalizers: [released.test/cleanup]
  managedFields:
  - apiVersion: released.test/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:finalizers:
          v:"dynwatch/never-set": {}
          v:"orphan": {}
    manager: dynwatch/orphan-tripwire
    operation: Apply
  - apiVersion: released.test/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:annotations:
          f:clusters.released.dynwatch/apps: {}
          f:kinds.released.dynwatch/apps: {}
    manager: released/apps
    operation: Update
    time: '2027-01-01T02:41:58Z'
  name: shop
  namespace: default
  uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4
---
apiVersion: v1
data: {late: edited, own: kept}
kind: ConfigMap
metadata:
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:late: {}
    manager: dynwatch/edit/released/apps/App/default/shop%late
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:own: {}
    manager: testkit
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: theirs
  namespace: default
---
apiVersion: v1
data: {a: b}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/child: default/kept, dynwatch/keep: 'true', dynwatch/owner-uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4,
    dynwatch/reference-withheld: 'true', operator-sdk/primary-resource: default/shop, operator-sdk/primary-resource-type: App.released.test}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:a: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/child: {}
          f:dynwatch/keep: {}
          f:dynwatch/owner-uid: {}
          f:dynwatch/reference-withheld: {}
          f:operator-sdk/primary-resource: {}
          f:operator-sdk/primary-resource-type: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: kept
  namespace: default
---
apiVersion: v1
data: {password: bWFkZSB1cA==}
kind: Secret
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/data: once}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:password: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/data: {}
        f:ownerReferences:
          k:{"uid":"eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4"}: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: password
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
type: Opaque
---
apiVersion: v1
data: {a: b}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/owner-uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4, operator-sdk/primary-resource: default/shop,
    operator-sdk/primary-resource-type: App.released.test}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:a: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/owner-uid: {}
          f:operator-sdk/primary-resource: {}
          f:operator-sdk/primary-resource-type: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: far
  namespace: kube-public
---
apiVersion: v1
data: {a: b}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/body-hash: c4558735cc74e690}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:a: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/body-hash: {}
        f:ownerReferences:
          k:{"uid":"eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4"}: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: replaceable
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
---
apiVersion: v1
data: {a: b}
kind: ConfigMap
metadata:
  annotations: {dynwatch/applied-by: released/apps}
  generateName: run-
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:a: {}
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:generateName: {}
        f:ownerReferences:
          k:{"uid":"eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4"}: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: run-44j6xrgtd8
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/template-hash: 1dac227459908822}
  managedFields:
  - apiVersion: apps/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/template-hash: {}
        f:ownerReferences:
          k:{"uid":"eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4"}: {}
      f:spec:
        f:selector: {}
        f:template:
          f:metadata:
            f:labels:
              f:app: {}
          f:spec:
            f:containers:
              k:{"name":"web"}:
                .: {}
                f:image: {}
                f:name: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: web
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
spec:
  progressDeadlineSeconds: 600
  replicas: 1
  revisionHistoryLimit: 10
  selector:
    matchLabels: {app: shop}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}
    type: RollingUpdate
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
      - image: shop:1
        imagePullPolicy: IfNotPresent
        name: web
        resources: {}
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: File
      dnsPolicy: ClusterFirst
      restartPolicy: Always
      schedulerName: default-scheduler
      securityContext: {}
      terminationGracePeriodSeconds: 30
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/owner-uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4, operator-sdk/primary-resource: default/shop@the-clusters-uid,
    operator-sdk/primary-resource-type: App.released.test}
  labels: {released.dynwatch/apps: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
  managedFields:
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
          f:dynwatch/owner-uid: {}
          f:operator-sdk/primary-resource: {}
          f:operator-sdk/primary-resource-type: {}
        f:labels:
          f:released.dynwatch/apps: {}
    manager: released/apps
    operation: Apply
    time: '2027-01-01T02:41:58Z'
  name: abroad
  namespace: default
---
# From Kubernetes 1.25.3, which keeps no managedFields for it.
apiVersion: v1
kind: PodTemplate
metadata:
  annotations: {dynwatch/applied-by: released/apps, dynwatch/created-as: default/twice}
  labels: {released.dynwatch/apps: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
  name: twice
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: eb7f9c9b-e6b8-45a4-a783-ea5c673dcac4}
template:
  spec:
    containers:
    - env:
      - {name: A, value: '1'}
      - {name: A, value: '2'}
      image: shop:1
      imagePullPolicy: IfNotPresent
      name: web
      resources: {}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
    dnsPolicy: ClusterFirst
    restartPolicy: Always
    schedulerName: default-scheduler
    securityContext: {}
    terminationGracePeriodSeconds: 30
