// The WebApp operator on controller-runtime: typed caches without managedFields, reads that copy nothing, protobuf for
// built-in kinds, and a write only where they differ. It leaves out the same as src/contenders/webapp_with_kube.rs.
package main

import (
	"context"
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

func (r *webApps) ensureWorkload(ctx context.Context, app *WebApp) (bool, error) {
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
		return false, err
	}
	_, err = ensure(ctx, r, app, &corev1.Service{}, func(s *corev1.Service) bool {
		return isLabelled(s.Spec.Selector, app) && len(s.Spec.Ports) > 0 && s.Spec.Ports[0].Port == 80
	}, func(s *corev1.Service) {
		s.Spec.Selector = labelsOf(app)
		s.Spec.Ports = []corev1.ServicePort{{Name: "http", Port: 80, TargetPort: intstr.FromString("http")}}
	})
	status, wanted := &deployment.Status, app.Spec.Replicas
	return status.ObservedGeneration == deployment.Generation && status.Replicas == wanted &&
		status.UpdatedReplicas == wanted && status.AvailableReplicas == wanted, err
}

func (r *webApps) ensureRoute(ctx context.Context, app *WebApp) (bool, error) {
	spec := RouteSpec{Host: app.Spec.Host}
	spec.To.Kind, spec.To.Name, spec.Port.TargetPort = "Service", app.Name, "http"
	route, err := ensure(ctx, r, app, &Route{},
		func(route *Route) bool { return route.Spec == spec }, func(route *Route) { route.Spec = spec })
	if ingress := (&networkingv1.Ingress{}); err == nil && r.Get(ctx, client.ObjectKeyFromObject(app), ingress) == nil {
		err = client.IgnoreNotFound(r.Delete(ctx, ingress))
	}
	for _, router := range route.Status.Ingress {
		if meta.IsStatusConditionTrue(router.Conditions, "Admitted") {
			return true, err
		}
	}
	return false, err
}

func (r *webApps) ensureIngress(ctx context.Context, app *WebApp) (bool, error) {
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
	return true, err
}

func (r *webApps) report(ctx context.Context, app *WebApp, isReady bool) error {
	ready := metav1.Condition{Type: "Ready", Status: "False", Reason: "ChildrenNotReady", ObservedGeneration: app.Generation}
	if isReady {
		ready.Status, ready.Reason = "True", "ChildrenReady"
	}
	stored := meta.FindStatusCondition(app.Status.Conditions, "Ready")
	if stored != nil && stored.Status == ready.Status && stored.ObservedGeneration == app.Generation {
		return nil
	}
	changed := app.DeepCopyObject().(*WebApp)
	meta.SetStatusCondition(&changed.Status.Conditions, ready)
	meta.SetStatusCondition(&changed.Status.Conditions,
		metav1.Condition{Type: "DependenciesReady", Status: "True", Reason: "Installed", ObservedGeneration: app.Generation})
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
	isAvailable, err := r.ensureWorkload(ctx, app)
	if err != nil {
		return reconcile.Result{}, err
	}
	isExposed, err := expose(ctx, app)
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{}, r.report(ctx, app, isAvailable && isExposed)
}

// Once the CRD of Routes is there, watches them and queues every WebApp.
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
		WatchesRawSource(operator.followRoutes(mgr)).
		WithOptions(controller.Options{MaxConcurrentReconciles: 8}).
		Complete(operator)
}
