// The WebApp operator on controller-runtime: typed caches without managedFields, reads that copy nothing, protobuf for
// built-in kinds, and a write only where they differ. It watches and reports the same as src/contenders/webapp_with_kube.rs.
package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

const (
	operatorName = "webapp-operator"
	managedBy    = "app.kubernetes.io/managed-by"
	appLabel     = "app.kubernetes.io/name"
)

type webApps struct {
	client.Client
	hasRoutes atomic.Bool
}

func labelsOf(app *WebApp) map[string]string {
	return map[string]string{managedBy: operatorName, appLabel: app.Name}
}

func isLabelled(labels map[string]string, app *WebApp) bool {
	return labels[managedBy] == operatorName && labels[appLabel] == app.Name
}

func ensure[T client.Object](ctx context.Context, c client.Client, app *WebApp, child T, isRight func(T) bool, mend func(T)) (T, error) {
	err := c.Get(ctx, client.ObjectKeyFromObject(app), child)
	isNew := errors.IsNotFound(err)
	if !isNew && (err != nil || isLabelled(child.GetLabels(), app) && metav1.IsControlledBy(child, app) && isRight(child)) {
		return child, err
	}
	child = child.DeepCopyObject().(T)
	child.SetNamespace(app.Namespace)
	child.SetName(app.Name)
	child.SetLabels(labels.Merge(child.GetLabels(), labelsOf(app)))
	mend(child)
	if err := controllerutil.SetControllerReference(app, child, c.Scheme()); err != nil {
		return child, err
	}
	if isNew {
		return child, c.Create(ctx, child)
	}
	return child, c.Update(ctx, child)
}

func whyUnready(deployment *appsv1.Deployment) string {
	status, wanted := &deployment.Status, *deployment.Spec.Replicas
	if status.ObservedGeneration != 0 && status.ObservedGeneration != deployment.Generation {
		return "its controller has not seen the latest change"
	}
	counters := [...]string{"replicas", "updatedReplicas", "availableReplicas", "readyReplicas"}
	for i, count := range [...]int32{status.Replicas, status.UpdatedReplicas, status.AvailableReplicas, status.ReadyReplicas} {
		if count < wanted {
			return fmt.Sprintf("%s is %d of %d", counters[i], count, wanted)
		}
	}
	return ""
}

func progressing(kind string, app *WebApp, why string) []string {
	if why == "" {
		return nil
	}
	return []string{fmt.Sprintf("%s %s (progressing: %s)", kind, app.Name, why)}
}

// This and the next two tell what is not ready.
func (r *webApps) ensureWorkload(ctx context.Context, app *WebApp) ([]string, error) {
	deployment, err := ensure(ctx, r, app, &appsv1.Deployment{}, func(d *appsv1.Deployment) bool {
		container := &d.Spec.Template.Spec.Containers[0]
		return *d.Spec.Replicas == app.Spec.Replicas && isLabelled(d.Spec.Template.Labels, app) &&
			container.Image == app.Spec.Image && len(container.Ports) > 0 && container.Ports[0].ContainerPort == 8080
	}, func(d *appsv1.Deployment) {
		d.Spec.Replicas, d.Spec.Selector = new(app.Spec.Replicas), &metav1.LabelSelector{MatchLabels: labelsOf(app)}
		d.Spec.Template.Labels = labelsOf(app)
		ports := []corev1.ContainerPort{{Name: "http", ContainerPort: 8080}}
		d.Spec.Template.Spec.Containers = []corev1.Container{{Name: "web", Image: app.Spec.Image, Ports: ports}}
	})
	if err != nil {
		return nil, err
	}
	_, err = ensure(ctx, r, app, &corev1.Service{}, func(s *corev1.Service) bool {
		return isLabelled(s.Spec.Selector, app) && len(s.Spec.Ports) > 0 && s.Spec.Ports[0].Port == 80
	}, func(s *corev1.Service) {
		s.Spec.Selector = labelsOf(app)
		s.Spec.Ports = []corev1.ServicePort{{Name: "http", Port: 80, TargetPort: intstr.FromString("http")}}
	})
	return progressing("Deployment", app, whyUnready(deployment)), err
}

func (r *webApps) ensureRoute(ctx context.Context, app *WebApp) ([]string, error) {
	spec := RouteSpec{Host: app.Spec.Host}
	spec.To.Kind, spec.To.Name, spec.Port.TargetPort = "Service", app.Name, "http"
	route, err := ensure(ctx, r, app, &Route{},
		func(route *Route) bool { return route.Spec == spec }, func(route *Route) { route.Spec = spec })
	if ingress := (&networkingv1.Ingress{}); err == nil && r.Get(ctx, client.ObjectKeyFromObject(app), ingress) == nil {
		err = client.IgnoreNotFound(r.Delete(ctx, ingress))
	}
	for _, router := range route.Status.Ingress {
		if meta.IsStatusConditionTrue(router.Conditions, "Admitted") {
			return nil, err
		}
	}
	return progressing("Route", app, "not admitted by a router"), err
}

func (r *webApps) ensureIngress(ctx context.Context, app *WebApp) ([]string, error) {
	_, err := ensure(ctx, r, app, &networkingv1.Ingress{}, func(ingress *networkingv1.Ingress) bool {
		rules := ingress.Spec.Rules
		return len(rules) > 0 && rules[0].Host == app.Spec.Host && rules[0].HTTP != nil &&
			rules[0].HTTP.Paths[0].Backend.Service != nil && rules[0].HTTP.Paths[0].Backend.Service.Name == app.Name
	}, func(ingress *networkingv1.Ingress) {
		service := &networkingv1.IngressServiceBackend{Name: app.Name, Port: networkingv1.ServiceBackendPort{Name: "http"}}
		path := networkingv1.HTTPIngressPath{Path: "/", PathType: new(networkingv1.PathTypePrefix)}
		path.Backend.Service = service
		rule := networkingv1.IngressRule{Host: app.Spec.Host}
		rule.HTTP = &networkingv1.HTTPIngressRuleValue{Paths: []networkingv1.HTTPIngressPath{path}}
		ingress.Spec.Rules = []networkingv1.IngressRule{rule}
	})
	return nil, err
}

func (r *webApps) report(ctx context.Context, app *WebApp, unready string) error {
	ready := metav1.Condition{Type: "Ready", Status: "False", Reason: "ChildrenNotReady", Message: unready, ObservedGeneration: app.Generation}
	if unready == "" {
		ready.Status, ready.Reason = "True", "ChildrenReady"
	}
	stored := meta.FindStatusCondition(app.Status.Conditions, "Ready")
	if stored != nil && stored.Message == unready && stored.ObservedGeneration == app.Generation {
		return nil
	}
	changed := app.DeepCopyObject().(*WebApp)
	meta.SetStatusCondition(&changed.Status.Conditions,
		metav1.Condition{Type: "DependenciesReady", Status: "True", Reason: "KindsInstalled", ObservedGeneration: app.Generation})
	meta.SetStatusCondition(&changed.Status.Conditions, ready)
	return r.Status().Patch(ctx, changed, client.MergeFrom(app))
}

func (r *webApps) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	defer progress.Add(1)
	app, expose := &WebApp{}, r.ensureIngress
	if err := r.Get(ctx, request.NamespacedName, app); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if r.hasRoutes.Load() {
		expose = r.ensureRoute
	}
	workload, err := r.ensureWorkload(ctx, app)
	if err != nil {
		return reconcile.Result{}, err
	}
	exposure, err := expose(ctx, app)
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{}, r.report(ctx, app, strings.Join(slices.Concat(workload, exposure), "; "))
}

// Once the CRD of Routes is there, watches them and queues every WebApp. The same watch would tell of Certificates.
func (r *webApps) followRoutes(mgr manager.Manager) source.Source {
	crd := &metav1.PartialObjectMetadata{}
	crd.SetGroupVersionKind(schema.GroupVersionKind{Group: "apiextensions.k8s.io", Version: "v1", Kind: "CustomResourceDefinition"})
	type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]
	start := func(ctx context.Context, q queue) {
		isServed := func(context.Context) (bool, error) {
			_, err := mgr.GetRESTMapper().RESTMapping(schema.GroupKind{Group: "route.openshift.io", Kind: "Route"}, "v1")
			return err == nil, nil
		}
		must(wait.PollUntilContextCancel(ctx, 100*time.Millisecond, false, isServed))
		owner := handler.EnqueueRequestForOwner(mgr.GetScheme(), mgr.GetRESTMapper(), &WebApp{}, handler.OnlyControllerOwner())
		routes, apps := source.Kind[client.Object](mgr.GetCache(), &Route{}, owner), &WebAppList{}
		must(routes.Start(ctx, q))
		must(routes.WaitForSync(ctx))
		r.hasRoutes.Store(true)
		must(r.List(ctx, apps))
		for i := range apps.Items {
			q.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&apps.Items[i])})
		}
	}
	return source.Kind[client.Object](mgr.GetCache(), crd, handler.Funcs{
		CreateFunc: func(_ context.Context, created event.CreateEvent, q queue) {
			if created.Object.GetName() == "routes.route.openshift.io" {
				go start(context.Background(), q)
			}
		},
	})
}

func labelledApp(_ context.Context, descendant client.Object) []reconcile.Request {
	return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: descendant.GetNamespace(), Name: descendant.GetLabels()[appLabel]}}}
}

func webAppManager() (manager.Manager, error) {
	register(scheme.Scheme, "demo.example.com", "WebApp", &WebApp{}, &WebAppList{})
	register(scheme.Scheme, "route.openshift.io", "Route", &Route{}, &List[Route, *Route]{})
	ours := cache.ByObject{Label: labels.SelectorFromSet(labels.Set{managedBy: operatorName})}
	mgr, err := manager.New(config.GetConfigOrDie(), manager.Options{
		Metrics: server.Options{BindAddress: "0"},
		Cache: cache.Options{
			DefaultTransform:             cache.TransformStripManagedFields(),
			DefaultUnsafeDisableDeepCopy: new(true),
			ByObject: map[client.Object]cache.ByObject{
				&appsv1.Deployment{}: ours, &corev1.Service{}: ours, &networkingv1.Ingress{}: ours,
				&appsv1.ReplicaSet{}: ours, &corev1.Pod{}: ours,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	operator := &webApps{Client: mgr.GetClient()}
	return mgr, builder.ControllerManagedBy(mgr).
		For(&WebApp{}).
		Owns(&appsv1.Deployment{}).
		Owns(&corev1.Service{}).
		Owns(&networkingv1.Ingress{}).
		Watches(&appsv1.ReplicaSet{}, handler.EnqueueRequestsFromMapFunc(labelledApp)).
		Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(labelledApp)).
		WatchesRawSource(operator.followRoutes(mgr)).
		WithOptions(controller.Options{MaxConcurrentReconciles: 8}).
		Complete(operator)
}
