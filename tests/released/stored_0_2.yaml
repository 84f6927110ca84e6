# What `operate` in stored_0_2.rs stored with dynwatch 0.2 on Kubernetes 1.34.3, less the metadata and the status that
# the server sets anew. The second App is from the moment after the CRD had dropped a version. The three CAs, in the
# midst of a rotation, were made by 0.2's code for this file, to last from 2020 to 2119. Nothing trusts them.
# Their `trustedSince` is in 2118, so that the rotation's next step is not due whenever the test runs. Never edit it.
apiVersion: released.test/v1
kind: App
metadata:
  annotations: {kinds.released.dynwatch/all-apps: 'Role.rbac.authorization.k8s.io,Secret,ServiceAccount'}
  name: shop
  namespace: default
  uid: 7d3072be-3a65-43a3-8b9a-77cdbac070e4
---
apiVersion: released.test/v1
kind: App
metadata:
  managedFields:
  - apiVersion: released.test/v1alpha1
    fieldsType: FieldsV1
    fieldsV1:
      f:spec:
        .: {}
        f:a: {}
    manager: testkit
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  name: longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong
  namespace: default
  uid: 4c82e059-8b51-4ad0-af5d-c1f43998c119
spec: {a: 1}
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
    time: '2026-12-29T05:31:00Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:shop: {}
    manager: dynwatch/edit/released/all apps/App/default/shop
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:world: {}
    manager: dynwatch/edit/released/world
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  - apiVersion: v1
    fieldsType: FieldsV1
    fieldsV1:
      f:data:
        f:own: {}
    manager: testkit
    operation: Apply
    time: '2026-12-29T05:31:00Z'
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
          k:{"uid":"7d3072be-3a65-43a3-8b9a-77cdbac070e4"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  name: once
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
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
          k:{"uid":"7d3072be-3a65-43a3-8b9a-77cdbac070e4"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  name: initial
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
---
apiVersion: v1
kind: Secret
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  labels: {released.dynwatch/all-apps: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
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
          k:{"uid":"7d3072be-3a65-43a3-8b9a-77cdbac070e4"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  name: named
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
type: Opaque
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  annotations: {dynwatch/applied-by: released/all apps}
  labels: {released.dynwatch/all-apps: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
  managedFields:
  - apiVersion: rbac.authorization.k8s.io/v1
    fieldsType: FieldsV1
    fieldsV1:
      f:metadata:
        f:annotations:
          f:dynwatch/applied-by: {}
        f:labels:
          f:released.dynwatch/all-apps: {}
        f:ownerReferences:
          k:{"uid":"7d3072be-3a65-43a3-8b9a-77cdbac070e4"}: {}
    manager: released/all apps
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  name: named
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, blockOwnerDeletion: true, controller: true, kind: App, name: shop, uid: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
rules: null
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations: {dynwatch/applied-by: shared}
  labels: {released.dynwatch/all-apps: ''}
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
          k:{"uid":"7d3072be-3a65-43a3-8b9a-77cdbac070e4"}: {}
    manager: released/all apps/7d3072be-3a65-43a3-8b9a-77cdbac070e4
    operation: Apply
    time: '2026-12-29T05:31:00Z'
  name: named
  namespace: default
  ownerReferences:
  - {apiVersion: released.test/v1, kind: App, name: shop, uid: 7d3072be-3a65-43a3-8b9a-77cdbac070e4}
---
apiVersion: v1
data: {authorities.json: eyJjdXJyZW50Ijp7ImNlcnRpZmljYXRlIjoiLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tXG5NSUlCd2pDQ0FVaWdBd0lCQWdJVVVxc3laZ0FxZVJpQ25TODV2VkVaYW5yZTF1Z3dDZ1lJS29aSXpqMEVBd013XG5IakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEUVRBZ0Z3MHhPVEV5TXpFd01EQXdNREZhXG5HQTh5TVRFNU1USXdPREF3TURBd01Wb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEXG5RVEIyTUJBR0J5cUdTTTQ5QWdFR0JTdUJCQUFpQTJJQUJEaS96VjNtZXJ3MHNET25lajA3Snc2aysvU1dsazdGXG5tYUwxWTVJeEpVdERoZFJrVTFhQ2JrMXBzbEFJN2ZLTTR4WGsvRTkzWXo5RytKMzVVd1dzMFFXdHUySlBrTVhsXG5vRk8ybDJ2WllucWw4dXN3L0VSZnVwU2tyMnlLMUVlL0tLTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHXG5BMVVkRGdRV0JCU29rZ0VyQ2sxeVVxcEJJVHAvWG1Fb21NZUFHVEFTQmdOVkhSTUJBZjhFQ0RBR0FRSC9BZ0VBXG5NQW9HQ0NxR1NNNDlCQU1EQTJnQU1HVUNNRk5Qd2x2bGkxNmtiN3FuakFsSXhwWDNNVkFrSkptMDFhUUkvUE9kXG53WXFPaVpXTnFxZHhlaGpQZXNGdzdNZkpNd0l4QUpvRkFCSGxFTUkxak9wU0JnZEdDcWxpam5CbFhrY0J4ZXpNXG5rNVRMVGJGRzhBTExWL2JTcjd2dHpma2Q5VnBUOVE9PVxuLS0tLS1FTkQgQ0VSVElGSUNBVEUtLS0tLVxuIiwia2V5IjoiLS0tLS1CRUdJTiBQUklWQVRFIEtFWS0tLS0tXG5NSUcyQWdFQU1CQUdCeXFHU000OUFnRUdCU3VCQkFBaUJJR2VNSUdiQWdFQkJEQ3QzcWVTZm1nQ2c4TkFIUGtmXG5hSjNPbG9paUhaMllOUE1lNE9Ib3hyVEZhKzd6ZnFvd00yM1NZMTNGUGNYMGt5T2haQU5pQUFRNHY4MWQ1bnE4XG5OTEF6cDNvOU95Y09wUHYwbHBaT3habWk5V09TTVNWTFE0WFVaRk5XZ201TmFiSlFDTzN5ak9NVjVQeFBkMk0vXG5SdmlkK1ZNRnJORUZyYnRpVDVERjVhQlR0cGRyMldKNnBmTHJNUHhFWDdxVXBLOXNpdFJIdnlnPVxuLS0tLS1FTkQgUFJJVkFURSBLRVktLS0tLVxuIiwiY3JlYXRlZCI6MTU3NzgzNjgwMSwiZXhwaXJlcyI6NDczMTQzNjgwMX0sIm5leHQiOnsiY2VydGlmaWNhdGUiOiItLS0tLUJFR0lOIENFUlRJRklDQVRFLS0tLS1cbk1JSUJ3akNDQVVpZ0F3SUJBZ0lVTzdQcU5vTFdSR2NJT1JaaFdEV1VPQkZLcTQwd0NnWUlLb1pJemowRUF3TXdcbkhqRWNNQm9HQTFVRUF3d1RaSGx1ZDJGMFkyZ2dkMlZpYUc5dmF5QkRRVEFnRncweE9URXlNekV3TURBd01ESmFcbkdBOHlNVEU1TVRJd09EQXdNREF3TWxvd0hqRWNNQm9HQTFVRUF3d1RaSGx1ZDJGMFkyZ2dkMlZpYUc5dmF5QkRcblFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkcxUFVkSXRyS0V0MW9pdDhIRFJsemg4V1FrcTFLaHlcblBSSFZ5Z3NQMDVLRjhUVUxxWWdib09KSHQ3NTVicVgxa1VGeFVEWFMxRnhCNmlDVW5tQlhHUnYzRWNVRzFnZFlcbmhMVmRsZWlrRmlZVWwvUlFCNFA0UXVQWjBnTXd0TUtOcGFORk1FTXdEZ1lEVlIwUEFRSC9CQVFEQWdJRU1CMEdcbkExVWREZ1FXQkJScVNMc3pzS2h5L2ExR0hkWmNPQm83OWFmbFpUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUFcbk1Bb0dDQ3FHU000OUJBTURBMmdBTUdVQ01RQzBLbWVHM0E3NWFDTklNb1dnMm5Kd3BoSGd5NktVWkVDRTd6Z2lcbnh2NEtaNFdLYjNoOEVsNjVIakFzeVhENmNRQUNNQmhxU0IvaDFjZDBhT1IvSkx2QTY4Z3NkeWZ4OXRuVWkyVjhcbk84SnJSQzFjL1U1S1RHY25NQWNCTm5YNzJOemRGZz09XG4tLS0tLUVORCBDRVJUSUZJQ0FURS0tLS0tXG4iLCJrZXkiOiItLS0tLUJFR0lOIFBSSVZBVEUgS0VZLS0tLS1cbk1JRzJBZ0VBTUJBR0J5cUdTTTQ5QWdFR0JTdUJCQUFpQklHZU1JR2JBZ0VCQkRCVXovZURlaGtvWVNoalBHNm1cblU3alpUQVlrMGdUMlIzWnIrVlB5QmthSGkzTVFEOWhJOG0wRmJSV2psUFNjQS8yaFpBTmlBQVJ0VDFIU0xheWhcbkxkYUlyZkJ3MFpjNGZGa0pLdFNvY2owUjFjb0xEOU9TaGZFMUM2bUlHNkRpUjdlK2VXNmw5WkZCY1ZBMTB0UmNcblFlb2dsSjVnVnhrYjl4SEZCdFlIV0lTMVhaWG9wQlltRkpmMFVBZUQrRUxqMmRJRE1MVENqYVU9XG4tLS0tLUVORCBQUklWQVRFIEtFWS0tLS0tXG4iLCJjcmVhdGVkIjoxNTc3ODM2ODAyLCJleHBpcmVzIjo0NzMxNDM2ODAyfSwidHJ1c3RlZFNpbmNlIjo0NzAwMDAwMDAwLCJwcmV2aW91cyI6Ii0tLS0tQkVHSU4gQ0VSVElGSUNBVEUtLS0tLVxuTUlJQndqQ0NBVWlnQXdJQkFnSVVJR1hNWmJUTGpNOEp6SzgvUFdjS3FnNnljWEl3Q2dZSUtvWkl6ajBFQXdNd1xuSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURCYVxuR0E4eU1URTVNVEl3T0RBd01EQXdNRm93SGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFxuUVRCMk1CQUdCeXFHU000OUFnRUdCU3VCQkFBaUEySUFCRVNJSSt0ZGZjSlBwM3Z0ZDQ3RUZoK25IcG9JYUpaUlxuMXZHZnRwUCttYzJBQ0h5aUFNdlBrdkpmZTE2cEhRY3hEaEdBWUcwNDR3QzIybkprLzE1RlF4bjlTOVROdksrWFxuN3p4NVZpMFU1N05mc0ZPMGhOaFErZXNyU2pJZG5YR3p2cU5GTUVNd0RnWURWUjBQQVFIL0JBUURBZ0lFTUIwR1xuQTFVZERnUVdCQlJpejQvVTlSU2NPOGMwc0pIK3duSzJ2RThMYmpBU0JnTlZIUk1CQWY4RUNEQUdBUUgvQWdFQVxuTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUcwTTJpSnFZSHdHL25oeUlyMlk4MTJlMUIvWjYwd0NrenYyamZ4NlxuZHdhQkd0MENvaVFjc25TYlZVelFyRm5GbndJeEFQdXRWamIvSUZtOEhNVmt6aHp0TlE2U2xZbEUvVEd5Tm1kYVxuVnVDcUs3bUJ4dW1HZHgxVld1VGdOd0hwWWVxdzR3PT1cbi0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS1cbiJ9,
  ca.crt: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVSUdYTVpiVExqTThKeks4L1BXY0txZzZ5Y1hJd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURCYQpHQTh5TVRFNU1USXdPREF3TURBd01Gb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkVTSUkrdGRmY0pQcDN2dGQ0N0VGaCtuSHBvSWFKWlIKMXZHZnRwUCttYzJBQ0h5aUFNdlBrdkpmZTE2cEhRY3hEaEdBWUcwNDR3QzIybkprLzE1RlF4bjlTOVROdksrWAo3eng1VmkwVTU3TmZzRk8waE5oUStlc3JTaklkblhHenZxTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJSaXo0L1U5UlNjTzhjMHNKSCt3bksydkU4TGJqQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUcwTTJpSnFZSHdHL25oeUlyMlk4MTJlMUIvWjYwd0NrenYyamZ4Ngpkd2FCR3QwQ29pUWNzblNiVlV6UXJGbkZud0l4QVB1dFZqYi9JRm04SE1Wa3poenROUTZTbFlsRS9UR3lObWRhClZ1Q3FLN21CeHVtR2R4MVZXdVRnTndIcFllcXc0dz09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0KLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVVXFzeVpnQXFlUmlDblM4NXZWRVphbnJlMXVnd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURGYQpHQTh5TVRFNU1USXdPREF3TURBd01Wb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkRpL3pWM21lcncwc0RPbmVqMDdKdzZrKy9TV2xrN0YKbWFMMVk1SXhKVXREaGRSa1UxYUNiazFwc2xBSTdmS000eFhrL0U5M1l6OUcrSjM1VXdXczBRV3R1MkpQa01YbApvRk8ybDJ2WllucWw4dXN3L0VSZnVwU2tyMnlLMUVlL0tLTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJTb2tnRXJDazF5VXFwQklUcC9YbUVvbU1lQUdUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUZOUHdsdmxpMTZrYjdxbmpBbEl4cFgzTVZBa0pKbTAxYVFJL1BPZAp3WXFPaVpXTnFxZHhlaGpQZXNGdzdNZkpNd0l4QUpvRkFCSGxFTUkxak9wU0JnZEdDcWxpam5CbFhrY0J4ZXpNCms1VExUYkZHOEFMTFYvYlNyN3Z0emZrZDlWcFQ5UT09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0KLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVTzdQcU5vTFdSR2NJT1JaaFdEV1VPQkZLcTQwd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURKYQpHQTh5TVRFNU1USXdPREF3TURBd01sb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkcxUFVkSXRyS0V0MW9pdDhIRFJsemg4V1FrcTFLaHkKUFJIVnlnc1AwNUtGOFRVTHFZZ2JvT0pIdDc1NWJxWDFrVUZ4VURYUzFGeEI2aUNVbm1CWEdSdjNFY1VHMWdkWQpoTFZkbGVpa0ZpWVVsL1JRQjRQNFF1UFowZ013dE1LTnBhTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJScVNMc3pzS2h5L2ExR0hkWmNPQm83OWFmbFpUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTVFDMEttZUczQTc1YUNOSU1vV2cybkp3cGhIZ3k2S1VaRUNFN3pnaQp4djRLWjRXS2IzaDhFbDY1SGpBc3lYRDZjUUFDTUJocVNCL2gxY2QwYU9SL0pMdkE2OGdzZHlmeDl0blVpMlY4Ck84SnJSQzFjL1U1S1RHY25NQWNCTm5YNzJOemRGZz09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0K}
kind: Secret
metadata: {name: released-webhook-ca, namespace: default}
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
    time: '2026-12-29T05:31:00Z'
  name: released.default
webhooks:
- admissionReviewVersions: [v1]
  clientConfig:
    caBundle: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVSUdYTVpiVExqTThKeks4L1BXY0txZzZ5Y1hJd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURCYQpHQTh5TVRFNU1USXdPREF3TURBd01Gb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkVTSUkrdGRmY0pQcDN2dGQ0N0VGaCtuSHBvSWFKWlIKMXZHZnRwUCttYzJBQ0h5aUFNdlBrdkpmZTE2cEhRY3hEaEdBWUcwNDR3QzIybkprLzE1RlF4bjlTOVROdksrWAo3eng1VmkwVTU3TmZzRk8waE5oUStlc3JTaklkblhHenZxTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJSaXo0L1U5UlNjTzhjMHNKSCt3bksydkU4TGJqQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUcwTTJpSnFZSHdHL25oeUlyMlk4MTJlMUIvWjYwd0NrenYyamZ4Ngpkd2FCR3QwQ29pUWNzblNiVlV6UXJGbkZud0l4QVB1dFZqYi9JRm04SE1Wa3poenROUTZTbFlsRS9UR3lObWRhClZ1Q3FLN21CeHVtR2R4MVZXdVRnTndIcFllcXc0dz09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0KLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVVXFzeVpnQXFlUmlDblM4NXZWRVphbnJlMXVnd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURGYQpHQTh5TVRFNU1USXdPREF3TURBd01Wb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkRpL3pWM21lcncwc0RPbmVqMDdKdzZrKy9TV2xrN0YKbWFMMVk1SXhKVXREaGRSa1UxYUNiazFwc2xBSTdmS000eFhrL0U5M1l6OUcrSjM1VXdXczBRV3R1MkpQa01YbApvRk8ybDJ2WllucWw4dXN3L0VSZnVwU2tyMnlLMUVlL0tLTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJTb2tnRXJDazF5VXFwQklUcC9YbUVvbU1lQUdUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUZOUHdsdmxpMTZrYjdxbmpBbEl4cFgzTVZBa0pKbTAxYVFJL1BPZAp3WXFPaVpXTnFxZHhlaGpQZXNGdzdNZkpNd0l4QUpvRkFCSGxFTUkxak9wU0JnZEdDcWxpam5CbFhrY0J4ZXpNCms1VExUYkZHOEFMTFYvYlNyN3Z0emZrZDlWcFQ5UT09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0KLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVTzdQcU5vTFdSR2NJT1JaaFdEV1VPQkZLcTQwd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURKYQpHQTh5TVRFNU1USXdPREF3TURBd01sb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkcxUFVkSXRyS0V0MW9pdDhIRFJsemg4V1FrcTFLaHkKUFJIVnlnc1AwNUtGOFRVTHFZZ2JvT0pIdDc1NWJxWDFrVUZ4VURYUzFGeEI2aUNVbm1CWEdSdjNFY1VHMWdkWQpoTFZkbGVpa0ZpWVVsL1JRQjRQNFF1UFowZ013dE1LTnBhTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJScVNMc3pzS2h5L2ExR0hkWmNPQm83OWFmbFpUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTVFDMEttZUczQTc1YUNOSU1vV2cybkp3cGhIZ3k2S1VaRUNFN3pnaQp4djRLWjRXS2IzaDhFbDY1SGpBc3lYRDZjUUFDTUJocVNCL2gxY2QwYU9SL0pMdkE2OGdzZHlmeDl0blVpMlY4Ck84SnJSQzFjL1U1S1RHY25NQWNCTm5YNzJOemRGZz09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0K
    service: {name: hooks, namespace: default, path: /validate--v1-serviceaccount, port: 39939}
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
    time: '2026-12-29T05:31:00Z'
  name: released.default
webhooks:
- admissionReviewVersions: [v1]
  clientConfig:
    caBundle: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVSUdYTVpiVExqTThKeks4L1BXY0txZzZ5Y1hJd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURCYQpHQTh5TVRFNU1USXdPREF3TURBd01Gb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkVTSUkrdGRmY0pQcDN2dGQ0N0VGaCtuSHBvSWFKWlIKMXZHZnRwUCttYzJBQ0h5aUFNdlBrdkpmZTE2cEhRY3hEaEdBWUcwNDR3QzIybkprLzE1RlF4bjlTOVROdksrWAo3eng1VmkwVTU3TmZzRk8waE5oUStlc3JTaklkblhHenZxTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJSaXo0L1U5UlNjTzhjMHNKSCt3bksydkU4TGJqQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUcwTTJpSnFZSHdHL25oeUlyMlk4MTJlMUIvWjYwd0NrenYyamZ4Ngpkd2FCR3QwQ29pUWNzblNiVlV6UXJGbkZud0l4QVB1dFZqYi9JRm04SE1Wa3poenROUTZTbFlsRS9UR3lObWRhClZ1Q3FLN21CeHVtR2R4MVZXdVRnTndIcFllcXc0dz09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0KLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVVXFzeVpnQXFlUmlDblM4NXZWRVphbnJlMXVnd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURGYQpHQTh5TVRFNU1USXdPREF3TURBd01Wb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkRpL3pWM21lcncwc0RPbmVqMDdKdzZrKy9TV2xrN0YKbWFMMVk1SXhKVXREaGRSa1UxYUNiazFwc2xBSTdmS000eFhrL0U5M1l6OUcrSjM1VXdXczBRV3R1MkpQa01YbApvRk8ybDJ2WllucWw4dXN3L0VSZnVwU2tyMnlLMUVlL0tLTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJTb2tnRXJDazF5VXFwQklUcC9YbUVvbU1lQUdUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTUZOUHdsdmxpMTZrYjdxbmpBbEl4cFgzTVZBa0pKbTAxYVFJL1BPZAp3WXFPaVpXTnFxZHhlaGpQZXNGdzdNZkpNd0l4QUpvRkFCSGxFTUkxak9wU0JnZEdDcWxpam5CbFhrY0J4ZXpNCms1VExUYkZHOEFMTFYvYlNyN3Z0emZrZDlWcFQ5UT09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0KLS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJ3akNDQVVpZ0F3SUJBZ0lVTzdQcU5vTFdSR2NJT1JaaFdEV1VPQkZLcTQwd0NnWUlLb1pJemowRUF3TXcKSGpFY01Cb0dBMVVFQXd3VFpIbHVkMkYwWTJnZ2QyVmlhRzl2YXlCRFFUQWdGdzB4T1RFeU16RXdNREF3TURKYQpHQTh5TVRFNU1USXdPREF3TURBd01sb3dIakVjTUJvR0ExVUVBd3dUWkhsdWQyRjBZMmdnZDJWaWFHOXZheUJEClFUQjJNQkFHQnlxR1NNNDlBZ0VHQlN1QkJBQWlBMklBQkcxUFVkSXRyS0V0MW9pdDhIRFJsemg4V1FrcTFLaHkKUFJIVnlnc1AwNUtGOFRVTHFZZ2JvT0pIdDc1NWJxWDFrVUZ4VURYUzFGeEI2aUNVbm1CWEdSdjNFY1VHMWdkWQpoTFZkbGVpa0ZpWVVsL1JRQjRQNFF1UFowZ013dE1LTnBhTkZNRU13RGdZRFZSMFBBUUgvQkFRREFnSUVNQjBHCkExVWREZ1FXQkJScVNMc3pzS2h5L2ExR0hkWmNPQm83OWFmbFpUQVNCZ05WSFJNQkFmOEVDREFHQVFIL0FnRUEKTUFvR0NDcUdTTTQ5QkFNREEyZ0FNR1VDTVFDMEttZUczQTc1YUNOSU1vV2cybkp3cGhIZ3k2S1VaRUNFN3pnaQp4djRLWjRXS2IzaDhFbDY1SGpBc3lYRDZjUUFDTUJocVNCL2gxY2QwYU9SL0pMdkE2OGdzZHlmeDl0blVpMlY4Ck84SnJSQzFjL1U1S1RHY25NQWNCTm5YNzJOemRGZz09Ci0tLS0tRU5EIENFUlRJRklDQVRFLS0tLS0K
    service: {name: hooks, namespace: default, path: /mutate--v1-serviceaccount, port: 39939}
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
---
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
    time: '2026-12-29T05:30:59Z'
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
    time: '2026-12-29T05:30:59Z'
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
    time: '2026-12-29T05:31:00Z'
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
