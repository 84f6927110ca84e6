# Custom kinds, each with its `definition` and the fields of `Sample`. Some parts are not valid.
apiVersion: likeness.test/v1
kind: Gadget
spec: {size: 1}
parts:
  - spec: {size: 2, colour: blue}
  - spec: {replicas: 2}
  - spec: {ports: [{name: a, port: 1}]}
  - spec: {ports: [{name: b, port: 2}, {name: a, port: 3, weight: 5}]}
  - spec: {tags: [x, "y"]}
  - spec: {tags: [z]}
  - spec: {plain: [1, 2]}
  - spec: {selector: {a: "1"}}
  - spec: {selector: {b: "2"}}
  - spec: {limits: {a: {most: 1}}}
  - spec: {limits: {b: {}}}
  - spec: {anything: {deep: {er: [1]}}}
  - spec: {anything: {other: true}}
  - spec: {target: http}
  - spec: {target: 80}
  - spec: {nested: {}}
  - spec: {unheardOf: 1}
  - spec: {colour: mauve}
  - spec: {size: large}
  - spec: {colour: null}
  - spec: {plain: null}
statuses:
  - {replicas: 1, selector: a=b}
  - conditions: [{type: One, status: "True"}]
  - conditions: [{type: Two, status: "False"}]
  - conditions: [{type: Two}]
definition:
  apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: gadgets.likeness.test}
  spec:
    group: likeness.test
    names: {kind: Gadget, plural: gadgets}
    scope: Namespaced
    versions:
      - name: v1
        served: true
        storage: true
        subresources:
          status: {}
          scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
        schema:
          openAPIV3Schema:
            type: object
            properties:
              spec:
                type: object
                required: [size]
                properties:
                  size: {type: integer}
                  replicas: {type: integer, default: 1}
                  colour: {type: string, enum: [red, blue], default: red}
                  ports:
                    type: array
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys: [name]
                    items:
                      type: object
                      required: [name]
                      properties: {name: {type: string}, port: {type: integer}, weight: {type: integer, default: 1}}
                  tags: {type: array, x-kubernetes-list-type: set, items: {type: string}}
                  plain: {type: array, items: {type: integer}}
                  empty: {type: array, items: {type: integer}, default: []}
                  selector: {type: object, x-kubernetes-map-type: atomic, additionalProperties: {type: string}}
                  limits:
                    type: object
                    additionalProperties: {type: object, properties: {most: {type: integer, default: 9}}}
                  anything: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  target: {x-kubernetes-int-or-string: true}
                  nested: {type: object, properties: {flag: {type: boolean, default: true}}}
              status:
                type: object
                properties:
                  replicas: {type: integer}
                  selector: {type: string}
                  conditions:
                    type: array
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys: [type]
                    items:
                      type: object
                      required: [type, status]
                      properties: {type: {type: string}, status: {type: string}}
---
# Cluster-scoped, with no status subresource, with the plural of a built-in kind, and stored in another version.
apiVersion: likeness.test/v2
kind: Service
parts:
  - spec: {a: 1}
  - spec: {a: 2}
  - status: {c: 1}
definition:
  apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: services.likeness.test}
  spec:
    group: likeness.test
    names: {kind: Service, plural: services}
    scope: Cluster
    versions:
      - name: v1
        served: true
        storage: true
        schema:
          openAPIV3Schema:
            type: object
            properties:
              spec: {type: object, properties: {a: {type: integer}}}
              status: {type: object, properties: {c: {type: integer}}}
      - name: v2
        served: true
        storage: false
        schema:
          openAPIV3Schema:
            type: object
            properties:
              spec: {type: object, properties: {a: {type: integer}}}
              status: {type: object, properties: {c: {type: integer}}}
